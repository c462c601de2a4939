# GRPO on GSM8K with a dense model. Give the file as published by openai/grade-school-math:
#   megatron-rl train gsm8k data.train=train.jsonl data.eval=test.jsonl
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  instruction: Think step by step, and end with the final number.
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 256
reward:
  name: math
  truncated: 0
evaluation:
  max_prompts: 200
algorithm:
  name: grpo
optimizer:
  lr: 5e-6
trainer:
  steps: 100
  eval_every: 25
  micro_batch_tokens: 2048
