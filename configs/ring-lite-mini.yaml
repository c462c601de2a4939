# All of Ring-lite's stages on a laptop CPU, with no download: an MoE of 1M random parameters learns to add digits.
# The code task asks what an expression returns, so that it needs no sandbox.
model:
  path: builtin:tiny-moe
  dtype: float32  # At this size bf16 is slower, also on a CPU that has it.
data:
  train: builtin:mini-math
  eval: [builtin:mini-math-held-out, builtin:mini-code-held-out, builtin:mini-science-held-out]
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 64
reward:
  truncated: 0
algorithm:
  name: c3po
  token_budget: 4096
  kl_coef: 1e-3
  entropy_coef: 5e-4
router:
  balance_coef: 1e-5
  z_coef: 1e-7
optimizer:
  lr: 2e-4
trainer:
  eval_every: 40
  save_every: 10
stages:
  - name: sft
    algorithm: {name: sft}
    data:
      train: [builtin:mini-math-worked, builtin:mini-code-worked, builtin:mini-science-worked]
      eval: null  # The next stage evaluates each epoch.
    sft: {epochs: 24, batch_size: 20}
    router: {balance_coef: 1e-3}
    optimizer: {lr: 2e-3, warmup_updates: 20, decay: cosine, final_share: 0.1, weight_decay: 0.1, betas: [0.9, 0.98]}
    trainer: {save_every: 0}
  - name: choose
    select: {band: [0.3, 0.5]}
    evaluation: {max_prompts: 100}
  - name: math
    trainer: {steps: 160}
  - name: code-science
    carry_optimizer: true
    data:
      train: [builtin:mini-code, builtin:mini-science]
    trainer: {steps: 120}
  - name: general
    algorithm: {name: sft}
    data:
      train:  # Training on chat alone would make the model forget its sums.
        - {path: builtin:mini-chat, weight: 2}
        - {path: builtin:mini-math-worked, weight: 1}
        - {path: builtin:mini-code-worked, weight: 0.5}
        - {path: builtin:mini-science-worked, weight: 0.5}
    sft: {epochs: 3, batch_size: 20}
    optimizer: {lr: 4e-4, warmup_updates: 10, decay: linear}
    trainer: {eval_every: 0, save_every: 0}
