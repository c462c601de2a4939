"""Multi-turn environments: the built-in Python tool, and the code that resets and steps any environment."""
