# The Ring-lite paper's dense baseline: its first three stages on Qwen2.5-7B, here on 64 GPUs of 80 GB.
# This recipe has been rehearsed, and has not run on GPUs.
# It reads long-cot.parquet, math.parquet and validation.parquet.
#   megatron-rl submit dense-7b slurm.partition=gpu
base: ring-lite
model:
  path: Qwen/Qwen2.5-7B
parallel:
  tp: 2
  ep: 1
cluster:
  nodes: 8
slurm:
  save_seconds: 1800  # Near its time limit, the job must finish a step's updates and then save.
rollout:
  engines: 64
router:
  balance_coef: 0
  z_coef: 0
  compare_with_engine: true
optimizer:
  lr: 2e-6
stages:
  sft: {sft: {epochs: 5}}
  code-science: null
  general: null
