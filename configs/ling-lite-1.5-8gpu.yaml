# C3PO on Ling-lite-1.5 (16.8B parameters), for one node of eight 80 GB GPUs and 400 GB of host memory.
# The losses and the learning rate are Ring-lite's. The batch and the response length are cut to fit one node.
# This recipe has been rehearsed, and has not run on GPUs.
#   scripts/torchrun.sh 8 ling-lite-1.5-8gpu data.train=math.parquet
#   megatron-rl submit ling-lite-1.5-8gpu data.train=math.parquet slurm.partition=gpu
model:
  path: inclusionAI/Ling-lite-1.5
  dtype: bfloat16
  backend: te
parallel:
  ep: 8
cluster:
  nodes: 1
  gpus_per_node: 8
data:
  instruction: Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 2048
rollout:
  engine: sglang
  placement: colocated
  engines: 4
  tp: 2
  prompts: 16
  group_size: 16
  max_new_tokens: 8192
reward:
  name: math
  truncated: 0
evaluation:
  temperature: 1.0
algorithm:
  name: c3po
  token_budget: 409600
  kl_coef: 1e-3
  entropy_coef: 5e-4
router:
  replay: rollout  # Not in Ring-lite's runs. It costs little, and keeps engine and trainer on the same experts.
  balance_coef: 1e-5
  z_coef: 1e-7
optimizer:
  lr: 3e-6
trainer:
  steps: 300
  eval_every: 25
  micro_batch_tokens: 10240
  recompute: true
