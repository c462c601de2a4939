"""Multi-turn environments: the built-in one, and how any is stepped."""
