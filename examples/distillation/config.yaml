model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct    # the student
  dtype: float32                               # many CPUs are slow at bf16
teacher:
  path: HuggingFaceTB/SmolLM2-135M-Instruct    # any model with the student's tokenizer
data:
  train: prompts.jsonl                         # prompts only: distillation needs no answers
  eval: held-out.jsonl
  system_prompt: Be brief.                     # the model's own system prompt is longer, and so slower
algorithm:
  name: distill
rollout:
  prompts: 8
  group_size: 1                                # there is no baseline, so one response to a prompt is enough
  max_new_tokens: 12
evaluation:
  reward: names_answer.py:names_answer
trainer:
  output_dir: runs/student
  keep_best: false                             # each checkpoint takes 1.6 GB
stages:
  # The student starts as the teacher's equal. This stage spoils it, so that it has something to learn.
  - name: forget
    algorithm: {name: sft}
    data: {train: refusals.jsonl, eval: null}
    sft: {batch_size: 4, keep_epochs: false}
    optimizer: {lr: 1e-4}
    trainer: {steps: 3}
  - name: distil
    optimizer: {lr: 5e-5}
    trainer: {steps: 8}
