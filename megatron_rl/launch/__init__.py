"""One worker-group interface over the ways to start ranks: in process, torchrun and Ray. Also Slurm submission."""
