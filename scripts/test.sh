#!/usr/bin/env bash
# Set up .venv, then lint, type-check and test. Usage: scripts/test.sh [pytest args]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev,ray,sglang-cpu,wandb
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
exec pytest "$@"
