#!/usr/bin/env bash
# Set up .venv, then train the quickstart. Usage: scripts/quickstart.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# Install the extras that the overrides need.
extras=
for override in "$@"; do
    case ${override#+} in
    rollout.engine=sglang) if nvidia-smi >/dev/null 2>&1; then extras+=,sglang; else extras+=,sglang-cpu; fi ;;
    launcher.name=ray) extras+=,ray ;;
    tensorboard.enabled=true) extras+=,tensorboard ;;
    wandb.enabled=true) extras+=,wandb ;;
    esac
done
"$root/scripts/setup.sh" "${extras#,}"
exec "$root/.venv/bin/python" -m megatron_rl train "$root/configs/quickstart.yaml" "$@"
