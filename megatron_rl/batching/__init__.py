"""Pure numpy: packing, shared prompts and balancing over ranks."""
