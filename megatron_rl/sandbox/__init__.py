"""Runs a model's programs under limits, away from the user's files and network."""
