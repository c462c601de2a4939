"""`megatron-rl doctor`: what is installed, and a self-test on the user's own hardware and layout."""
