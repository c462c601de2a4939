# quickstart-sums with LoRA. The upcycled model is frozen, and an adapter of 4% of its size learns the sums.
base: quickstart-sums
model:
  lora: {rank: 16}
optimizer:
  lr: 3e-4  # Thirty times the base's. B starts at zero, and this run has only 15 updates.
