"""Reinforcement learning for Mixture-of-Experts language models on stock Megatron-Core."""
