# Ring-lite (arXiv 2506.14731) from Ling-lite-1.5, on 256 H800s.
# This recipe has been rehearsed, and has not run on GPUs.
# ring-lite-mini runs the same stages on a laptop. docs/ring-lite.md says which settings the paper does not give.
# It reads the files below from the working directory. To name others, add data.train=FILE for the math prompts,
# data.eval=FILE, stages.sft.data.train=FILE and so on.
#   megatron-rl submit ring-lite slurm.partition=gpu
model:
  path: inclusionAI/Ling-lite-1.5
  dtype: bfloat16
  backend: te
parallel:
  ep: 8
launcher:
  name: ray
cluster:
  nodes: 32
  gpus_per_node: 8
data:
  train: math.parquet
  eval: validation.parquet
  instruction: Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 2048
rollout:
  engine: sglang
  engines: 256
  prompts: 512
  group_size: 16
  max_new_tokens: 22528  # A context of 24,576, with the prompt.
reward:
  truncated: 0
evaluation:
  temperature: 1.0
  top_p: 0.95
  max_new_tokens: 30720
algorithm:
  name: c3po
  # The paper's 409,600 is 0.4% of a step's tokens: 32 responses of 12,800. Here it is the budget of one update over
  # all ranks, and would leave 256 GPUs 1,600 tokens each. So each of 8 updates takes 1,024 responses of 12,000.
  token_budget: 12288000
  updates_per_rollout: 8
  kl_coef: 1e-3
  entropy_coef: 5e-4
router:
  balance_coef: 1e-5
  z_coef: 1e-7
  compare_with_engine: false  # The paper uses no route replay, and one step's routes would take 16 GB.
optimizer:
  lr: 3e-6
  warmup_updates: 80
trainer:
  eval_every: 25
  save_every: 10
  micro_batch_tokens: 32768
  recompute: true
stages:
  - name: sft
    algorithm: {name: sft}
    data: {train: {path: long-cot.parquet, instruction: ''}}
    sft: {epochs: 3, batch_size: 256, max_tokens: 32768}
    optimizer: {lr: 3e-4, weight_decay: 0.1, decay: cosine, warmup_updates: 300}
    trainer: {eval_every: 0, save_every: 500}
  - name: choose
    select: {band: [0.3, 0.5], responses: 1024}
  - name: math
    trainer: {steps: 500}
  - name: code-science
    carry_optimizer: true
    data:
      train:
        - {path: code.parquet, domain: code, instruction: ''}
        - {path: science.parquet, domain: science}
    rollout: {max_new_tokens: 30720}  # A context of 32,768, with the prompt.
    optimizer: {warmup_updates: 0}
    trainer: {steps: 300}
  - name: general
    algorithm: {name: sft}
    data: {train: {path: general.parquet, instruction: ''}}
    sft: {epochs: 1, batch_size: 256, max_tokens: 32768}
    optimizer: {lr: 1e-5, weight_decay: 0.1, decay: cosine, warmup_updates: 20}
    trainer: {eval_every: 0, save_every: 500}
