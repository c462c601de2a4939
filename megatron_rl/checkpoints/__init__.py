"""The stored format of checkpoints. Ranks write and load their tensors in actor/checkpoint.py."""
