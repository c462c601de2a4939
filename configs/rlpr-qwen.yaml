# RLPR as published for Qwen2.5-7B, on one node of eight 80 GB GPUs.
# This recipe has been rehearsed, and has not run on GPUs.
# The data is RLPR's own (CC BY-NC 4.0), whose first message asks for think and answer tags.
#   scripts/torchrun.sh 8 rlpr-qwen data.train=rlpr_train.parquet 'data.eval=test/*.parquet'
# Evaluation asks a judge, which docs/rewards.md shows how to name. USED_MODEL=no_api grades by rules alone.
model:
  path: Qwen/Qwen2.5-7B
  dtype: bfloat16
  backend: te
parallel:
  tp: 2
slurm:
  save_seconds: 2400  # Near its time limit, the job must finish a step's updates and then save.
data:
  max_prompt_tokens: 2048
rollout:
  engine: sglang
  engines: 8
  prompts: 768
  group_size: 8
  max_new_tokens: 3072
  temperature: 1.0
reward:
  name: rlpr
evaluation:
  temperature: 1.0
  judge: true
algorithm:
  name: grpo
  updates_per_rollout: 4  # Mini-batches of 192 prompts.
  normalizer: token
  clip_low: 0.2
  clip_high: 0.27
  entropy_coef: 1e-3
  filter: std
  std_beta: 0.5
optimizer:
  lr: 1e-6
trainer:
  steps: 300
  eval_every: 10
  micro_batch_tokens: 8192
  recompute: true
