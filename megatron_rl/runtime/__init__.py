"""What follows from a config, a model and the hardware: the run spec, its layout, its FLOPs and its memory."""
