# RLPR as published for Gemma-2-2B-it. This recipe has been rehearsed, and has not run on GPUs.
# As for Llama, each row's system message is dropped, and an instruction in the user's turn asks for answer tags.
# Evaluation asks a judge, which docs/rewards.md shows how to name. USED_MODEL=no_api grades by rules alone.
base: rlpr-llama
model:
  path: google/gemma-2-2b-it
data:
  max_prompt_tokens: 1024
algorithm:
  std_beta: 1.0
