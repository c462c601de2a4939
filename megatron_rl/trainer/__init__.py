"""The training loop, and what surrounds it: building a run, stages, evaluation, checkpoints and recovery."""
