# BroRL: go on from ProRLv2's checkpoint with 512 responses a prompt, on 64 GPUs.
# This recipe has been rehearsed, and has not run on GPUs.
#   megatron-rl submit brorl data.train=math.parquet model.path=runs/prorl/hf
base: prorl
model:
  path: nvidia/Nemotron-Research-Reasoning-Qwen-1.5B
launcher:
  name: ray
cluster:
  nodes: 8
slurm:
  save_seconds: 3600
rollout:
  engines: 64
  prompts: 128
  group_size: 512
  max_new_tokens: 14336  # A context of 16,384, with the prompt.
optimizer:
  lr_responses: 8192  # ProRL's 512 x 16. This run has 8 times as many, so the rate is multiplied by sqrt(8).
trainer:
  steps: 200
