#!/usr/bin/env bash
# Set up .venv, then train the quickstart. Usage: scripts/quickstart.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m megatron_rl train "$root/configs/quickstart.yaml" "$@"
