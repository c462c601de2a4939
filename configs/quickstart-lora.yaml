# The quickstart with LoRA. The upcycled model is frozen, and an adapter of 4% of its size learns the task.
base: quickstart
model:
  lora: {rank: 16}
optimizer:
  lr: 3e-4  # Fifteen times the quickstart's. B starts at zero, and this run has only 15 updates.
