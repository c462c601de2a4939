# C3PO on Qwen3-30B-A3B, for one node of eight 80 GB GPUs and 650 GB of host memory, which holds AdamW's state.
# This recipe has been rehearsed, and has not run on GPUs.
#   scripts/torchrun.sh 8 qwen3-30b-a3b-8gpu data.train=math.parquet
#   megatron-rl submit qwen3-30b-a3b-8gpu data.train=math.parquet slurm.partition=gpu
base: ling-lite-1.5-8gpu
model:
  path: Qwen/Qwen3-30B-A3B
parallel:
  tp: 2
slurm:
  save_seconds: 1800  # Near its time limit, the job must finish a step's updates, and one node then writes 430 GB.
rollout:
  engines: 2
  tp: 4
optimizer:
  lr: 1e-6
  offload: true
