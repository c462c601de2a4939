model:
  path: builtin:tiny-moe        # random weights, so nothing is downloaded
  dtype: float32                # bf16 would round small updates away
  lora: {rank: 4, alpha: 16}    # without this key, the whole model is trained
data:
  train: builtin:arithmetic
rollout:
  prompts: 2
  group_size: 16
  max_new_tokens: 4
reward:
  name: digits.py:digits
optimizer:
  lr: 1e-2                      # for this tiny model only; a real model's adapter takes about 1e-4
trainer:
  steps: 20
  output_dir: runs/my-lora
