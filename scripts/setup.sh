#!/usr/bin/env bash
# Make .venv and install the project into it, unless that is already done. Usage: scripts/setup.sh [EXTRA,EXTRA]
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}
# Where this script and .ci/run put uv, on a machine that has none.
PATH=$PATH:$PWD/.uv/bin

is_new_enough() { "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1; }

find_python() {
    local candidate pyenv_root=${PYENV_ROOT:-$HOME/.pyenv}
    # 3.12 is what the tests run on, so it comes first.
    for candidate in python3.12 "$pyenv_root"/versions/3.12*/bin/python \
        python3 python3.13 python3.14 python "$pyenv_root"/versions/3.*/bin/python; do
        if is_new_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

make_venv_with_uv() {
    command -v uv >/dev/null || python3 -m pip install --quiet --upgrade --target .uv uv || return
    uv venv --quiet --clear --seed --python 3.12 .venv
}

install() {
    # uv is several times as fast, but it does not read pip's settings, which may name a mirror.
    if command -v uv >/dev/null; then
        uv pip install --quiet --python .venv/bin/python --compile-bytecode --constraint constraints.txt "$@" >&2 && return
        echo "uv failed, so pip takes over." >&2
    fi
    .venv/bin/python -m pip install --quiet --constraint constraints.txt "$@" >&2
}

if ! is_new_enough .venv/bin/python || ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    echo "Making .venv" >&2
    if python=${PYTHON:-$(find_python)}; then
        is_new_enough "$python" || { echo "Error: PYTHON=$python is not Python 3.12 or newer with venv." >&2; exit 1; }
        "$python" -m venv --clear .venv
    elif ! make_venv_with_uv; then
        echo "Error: found no Python 3.12 or newer, and uv could not get one. Install one, or name it in PYTHON." >&2
        exit 1
    fi
fi

stamp=.venv/installed-$extras
wanted=$({ pwd; cat pyproject.toml constraints.txt; } | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing into .venv. The first time, this downloads PyTorch and takes a few minutes." >&2
    install --editable ".${extras:+[$extras]}"
    if [[ ,$extras, == *,sglang-cpu,* ]]; then
        install --no-deps sglang
    fi
    if [[ ,$extras, == *,dev,* ]]; then
        # The rehearsal of the GPU code runs Transformer Engine's Python layers. They stay off the import path, because
        # without their binaries they fail to import.
        install --no-deps --upgrade --target .venv/rehearsal transformer-engine
    fi
    echo "$wanted" >"$stamp"
fi
