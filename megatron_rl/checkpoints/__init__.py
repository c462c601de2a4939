"""Resumable state: its format, when it is saved, and what may resume it. The ranks' half is actor/checkpoint.py."""
