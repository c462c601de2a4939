"""What a run records: its folder, its progress on screen, and its logs in TensorBoard and Weights & Biases."""
