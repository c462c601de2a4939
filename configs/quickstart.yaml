# Upcycle a small chat model into a 4-expert MoE, then teach it with C3PO to find the largest of three numbers.
# Made for a laptop CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # In bf16, most of so short a run's updates would round away, and the reward would stay flat.
  # With rollout.engine=sglang on a GPU, the servers still generate in bf16.
  upcycle: {experts: 4, top_k: 2}
data:
  train: builtin:largest
  eval: builtin:largest-held-out
  system_prompt: Answer briefly.
  continue_final_message: true  # These rows start the reply with "The largest is", so the model names a number at once.
rollout:
  prompts: 4
  group_size: 8
  max_new_tokens: 16
reward:
  truncated: 0  # A response that reaches max_new_tokens gets a reward of 0.
algorithm:
  name: c3po
  token_budget: 384
router:
  replay: rollout
optimizer:
  lr: 2e-5
  warmup_updates: 4  # Without a warm-up, much of the reward's rise would be over by the third step.
trainer:
  steps: 15
