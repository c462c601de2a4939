# GRPO with route replay on a small MoE (Granite, 1.3B parameters) and GSM8K, for one GPU of 40 GB or more.
# It downloads the model and the data. This recipe has been rehearsed, and has not run on a GPU.
#   megatron-rl train one-gpu
#   megatron-rl train one-gpu optimizer.offload=true    # for a GPU of 24 GB
#   megatron-rl train one-gpu rollout.engine=embedded   # without SGLang, and slower
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
cluster:
  gpus_per_node: 1
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  instruction: Think step by step, and end with the final number.
  max_prompt_tokens: 512
rollout:
  engine: sglang
  prompts: 32
  group_size: 8
  max_new_tokens: 512
reward:
  name: math
  truncated: 0
evaluation:
  max_prompts: 500
algorithm:
  name: grpo
router:
  replay: rollout
optimizer:
  lr: 2e-6
trainer:
  steps: 200
  eval_every: 25
  micro_batch_tokens: 8192
  recompute: true
