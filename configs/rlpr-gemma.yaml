# RLPR's settings for Gemma-2-2B-it. Gemma's family is NOT SUPPORTED, so this config is refused as it stands.
# Give model.path a model of a family in docs/models.md to use the settings.
base: rlpr-llama
model:
  path: google/gemma-2-2b-it
data:
  max_prompt_tokens: 1024
algorithm:
  std_beta: 1.0
