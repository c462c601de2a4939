model:
  path: builtin:tiny-moe-tools    # the smallest built-in model, with random weights
  dtype: float32                  # at this size, bf16 is slower on a CPU
environment:
  agent: agent.py:play
data:
  train: games.jsonl              # the agent gets each row, so a row needs no prompt
rollout:
  prompts: 6
  group_size: 8
  max_new_tokens: 48              # for all guesses and hints together
  save: true                      # keeps the games, so that you can read them
guard:
  watch: []                       # a tiny model that learns by heart looks like a collapse
trainer:
  output_dir: runs/guessing
stages:
  # Random weights hardly ever write a digit. These chats show the format, but their guesses ignore the hints.
  - name: format
    algorithm: {name: sft}
    data: {train: chats.jsonl}
    sft: {batch_size: 12, keep_epochs: false}
    optimizer: {lr: 3e-3}
    trainer: {steps: 30}
  - name: rl
    optimizer: {lr: 3e-4}
    trainer: {steps: 70}
