# C3PO on the text model of Qwen3.5-35B-A3B with Ring-lite's losses and batch, on 64 GPUs of 80 GB.
# Each node needs 550 GB of host memory.
# This recipe has been rehearsed, and has not run on GPUs.
#   megatron-rl submit qwen3.5-35b-a3b data.train=math.parquet slurm.partition=gpu
base: qwen3-30b-a3b
model:
  path: Qwen/Qwen3.5-35B-A3B
parallel:
  tp: 2  # The model has two key-value heads.
rollout:
  engines: 32
  tp: 2
evaluation:
  top_k: 20
