# C3PO on Qwen3-30B-A3B with Ring-lite's losses and batch, on 64 GPUs of 80 GB.
# This recipe has been rehearsed, and has not run on GPUs.
#   megatron-rl submit qwen3-30b-a3b data.train=math.parquet slurm.partition=gpu
base: ring-lite
stages: null
model:
  path: Qwen/Qwen3-30B-A3B
parallel:
  tp: 4
  ep: 8  # Within a node, so that tokens reach their experts over NVLink.
cluster:
  nodes: 8
slurm:
  save_seconds: 1800  # Near its time limit, the job must finish a step's updates and then save.
data:
  eval: null
rollout:
  engines: 16
  tp: 4
router:
  replay: rollout  # Keeps the engine and the trainer on the same experts.
  compare_with_engine: true
optimizer:
  lr: 1e-6
trainer:
  steps: 300
  micro_batch_tokens: 24576
