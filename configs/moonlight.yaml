# C3PO on Moonlight (16B parameters, in DeepSeek-V3's design), for one node of eight 80 GB GPUs and 400 GB of host memory.
# This recipe has been rehearsed, and has not run on GPUs.
# The model's tokenizer exists only as code in its repository, which you must allow to run.
#   scripts/torchrun.sh 8 moonlight data.train=math.parquet model.trust_remote_code=true
base: ling-lite-1.5-8gpu
model:
  path: moonshotai/Moonlight-16B-A3B-Instruct
rollout:
  max_new_tokens: 6144  # With the prompt, the model's whole context of 8,192.
optimizer:
  lr: 1e-6
trainer:
  micro_batch_tokens: 8192
