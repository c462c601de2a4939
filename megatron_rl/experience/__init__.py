"""Where each step's samples come from, and what becomes of every prompt."""
