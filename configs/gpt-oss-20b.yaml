# C3PO on gpt-oss-20b, for one node of eight 80 GB GPUs and 450 GB of host memory.
# Its MXFP4 experts are read into bf16, in which they are trained and served.
# This recipe has been rehearsed, and has not run on GPUs.
#   scripts/torchrun.sh 8 gpt-oss-20b data.train=math.parquet
base: ling-lite-1.5-8gpu
model:
  path: openai/gpt-oss-20b
parallel:
  tp: 2
slurm:
  save_seconds: 1200  # Near its time limit, the job must finish a step's updates and then save.
optimizer:
  lr: 1e-6
