# RLPR as published for Llama-3.1-8B-Instruct. This recipe has been rehearsed, and has not run on GPUs.
base: rlpr-qwen
model:
  path: meta-llama/Llama-3.1-8B-Instruct
data:
  drop_system: true
  instruction: Reason step by step, and put the final answer between <answer> and </answer>.
rollout:
  prompts: 256  # Four mini-batches of 64 prompts.
  temperature: 0.6
reward:
  think_tags: false
evaluation:
  temperature: 0.6
algorithm:
  std_beta: 0.9
