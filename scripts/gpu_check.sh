#!/usr/bin/env bash
# Check that training works on one GPU. It installs nothing. Usage: scripts/gpu_check.sh [--json FILE] [--help]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [[ -n ${PYTHON:-} ]]; then
    python=$PYTHON
elif [[ -x $root/.venv/bin/python ]]; then
    python=$root/.venv/bin/python
else
    python=$(command -v python3 || echo python)
fi
if ! "$python" -c 'import sys, psutil; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
    echo "Error: $python is not Python 3.12 or newer with psutil. Run scripts/setup.sh gpu, or name another in PYTHON." >&2
    exit 2
fi
# SGLang compiles kernels with the environment's ninja, which it looks for on PATH.
PATH=$(dirname "$(command -v "$python")"):$PATH
PYTHONPATH=$root/benchmarks${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m gpu_check "$@"
