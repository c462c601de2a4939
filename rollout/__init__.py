"""Producing samples: their types, the engine protocol and the engines."""
