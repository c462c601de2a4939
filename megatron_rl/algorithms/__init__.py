"""The RL maths, apart from any model or process: advantages, filters, the token budget, loss weights and objectives."""
