# ProRLv2 for a 1.5B model, on one node of eight 80 GB GPUs.
# This recipe has been rehearsed, and has not run on GPUs.
#   scripts/torchrun.sh 8 prorl data.train=math.parquet
# Its authors give no weight for the length reward, and only a range of 200 to 500 for the reference model's resets.
# Those two values are our choice.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  dtype: bfloat16
  backend: te
slurm:
  save_seconds: 2400  # Near its time limit, the job must finish a step's updates and then save.
data:
  max_prompt_tokens: 2048
rollout:
  engine: sglang
  engines: 8
  prompts: 512
  group_size: 16
  max_new_tokens: 8192
reward:
  truncated: 0
  plus:
    - {name: cosine_length, weight: 0.1, schedule: [25, 125]}  # On for 25 steps (100 updates), then off for 125.
evaluation:
  temperature: 0.6
  top_p: 0.95
  samples: 16
algorithm:
  name: reinforce_pp_baseline
  updates_per_rollout: 4
  clip_low: 0.2
  clip_high: 0.28
  filter: outcome
  kl_coef: 1e-4
  reference_reset_steps: 300
optimizer:
  lr: 2e-6
trainer:
  steps: 3000
  micro_batch_tokens: 16384
  recompute: true
