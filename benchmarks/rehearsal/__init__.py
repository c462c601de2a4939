"""Runs the trainer's GPU code without a GPU, on tensors that have shapes and no values. See docs/rehearsal.md."""
