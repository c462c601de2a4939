"""Held-out evaluation, during a run or alone."""
