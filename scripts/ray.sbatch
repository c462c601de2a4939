#!/bin/bash
# An example Slurm job that trains on Ray. Edit it, and submit it from the checkout:
#   sbatch scripts/ray.sbatch CONFIG launcher.workers=RANKS [key=value ...]
# `megatron-rl submit` writes such a script for you, and also downloads the model first.
#SBATCH --job-name=megatron-rl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
#SBATCH --time=24:00:00
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export MASTER_ADDR MASTER_PORT=$((19000 + SLURM_JOB_ID % 1000)) RAY_AUTH_MODE=token RAY_AUTH_TOKEN PYTHONUNBUFFERED=1

srun --kill-on-bad-exit=1 "${PYTHON:-.venv/bin/python}" -m megatron_rl.launch.slurm_ray "$@" &
source scripts/requeue.sh
