model:
  path: builtin:tiny-moe       # random weights, so nothing is downloaded
data:
  train: builtin:arithmetic    # rows with a question and an answer
rollout:
  prompts: 4
  group_size: 8
  max_new_tokens: 4
reward:
  name: my_reward.py:bare_number
optimizer:
  lr: 3e-3                     # for this tiny model only; real models take about 1e-6
trainer:
  steps: 15
  output_dir: runs/my-reward
