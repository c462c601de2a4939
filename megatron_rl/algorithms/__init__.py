"""Pure functions: advantages, the token budget, loss weights and objectives."""
