#!/bin/bash
# An example Slurm job that trains under torchrun. Edit it, and submit it from the checkout:
#   sbatch scripts/torchrun.sbatch CONFIG [key=value ...]
# Every GPU gets a trainer rank. To leave GPUs for disaggregated engines, set RANKS_PER_NODE.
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
export MASTER_ADDR MASTER_PORT=$((19000 + SLURM_JOB_ID % 1000)) NODES=$SLURM_NNODES PYTHONUNBUFFERED=1

# shellcheck disable=SC2016  # Each node expands its own SLURM_NODEID.
srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' - \
    scripts/torchrun.sh "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" "$@" &
source scripts/requeue.sh
