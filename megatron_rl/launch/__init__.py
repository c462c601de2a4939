"""One worker-group interface over the ways to start ranks: in process, or under torchrun."""
