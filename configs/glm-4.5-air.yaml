# C3PO on GLM-4.5-Air (106B parameters) with Ring-lite's losses and batch, on 64 GPUs of 80 GB.
# Each node needs 650 GB of host memory.
# This recipe has been rehearsed, and has not run on GPUs.
#   megatron-rl submit glm-4.5-air data.train=math.parquet slurm.partition=gpu
base: qwen3-30b-a3b
model:
  path: zai-org/GLM-4.5-Air
parallel:
  pp: 4
slurm:
  save_seconds: 4500  # Near its time limit, the job must finish a step's updates and then save.
rollout:
  engines: 8
  tp: 8
evaluation:
  temperature: 0.6
