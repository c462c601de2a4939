# C3PO on Moonlight (16B parameters, with DeepSeek-V3's layers), for one node of eight 80 GB GPUs.
# This recipe has been rehearsed, and has not run on GPUs.
#   scripts/torchrun.sh 8 moonlight data.train=math.parquet
base: ling-lite-1.5-8gpu
model:
  path: moonshotai/Moonlight-16B-A3B-Instruct
  trust_remote_code: true  # Its tokenizer exists only as code in the model's repository, which this lets run.
rollout:
  max_new_tokens: 6144  # With the prompt, the model's whole context of 8,192.
optimizer:
  lr: 1e-6
trainer:
  micro_batch_tokens: 8192
