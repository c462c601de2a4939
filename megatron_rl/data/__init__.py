"""Prompts: reading rows, applying the chat template, and drawing them in order."""
