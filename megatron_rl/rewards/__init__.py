"""Grading responses."""
