model:
  path: builtin:tiny-moe-tools    # random weights, and a chat template that knows tools
  dtype: float32                  # at this size, bf16 is slower on a CPU
environment:
  tools: [orchard.py:count, orchard.py:find]
  max_turns: 2                    # one call, and then the answer
data:
  train: questions.jsonl
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 48              # for all turns and the tools' results together
  save: true                      # keeps the episodes, so that you can read them
guard:
  watch: []                       # a tiny model that learns by heart looks like a collapse
trainer:
  output_dir: runs/orchard
stages:
  # Random weights never write a call. These chats show the format, but half of them call the wrong tool.
  - name: format
    algorithm: {name: sft}
    data: {train: chats.jsonl}
    sft: {batch_size: 16, keep_epochs: false}
    optimizer: {lr: 3e-3}
    trainer: {steps: 40}
  # The only reward is for the right final answer, which the built-in grader checks.
  - name: rl
    optimizer: {lr: 3e-4}
    trainer: {steps: 20}
