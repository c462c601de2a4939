# The quickstart's model learns to answer small sums. Most of what it gains is the form of a short answer.
base: quickstart
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic-held-out
  continue_final_message: false
optimizer:
  lr: 1e-5  # Faster or longer training starts to damage the arithmetic that the model already has.
