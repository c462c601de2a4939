#!/usr/bin/env bash
# Train on several ranks. Usage: scripts/torchrun.sh RANKS_PER_NODE CONFIG [key=value ...]
# For several nodes, run it on each with NODES, NODE_RANK, MASTER_ADDR and, optionally, MASTER_PORT set.
set -euo pipefail
if [[ $# -lt 2 ]]; then
    echo "Usage: $0 RANKS_PER_NODE CONFIG [key=value ...]" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
[[ -x $python ]] || python=python3
ranks=$1
shift

if [[ ${NODES:-1} -gt 1 ]]; then
    rendezvous=(--nnodes "$NODES" --node-rank "${NODE_RANK:?must be the number of this node, counted from 0}"
        --master-addr "${MASTER_ADDR:?must be the address of node 0}" --master-port "${MASTER_PORT:-29500}")
else
    # torchrun's TCP store listens on every interface. On one node, ranks can rendezvous through files instead.
    folder=$(mktemp -d)
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 MEGATRON_RL_INIT_METHOD="file://$folder/ranks"
    rendezvous=(--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$folder/agents" --local-addr 127.0.0.1)
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # Avoids torchrun's warning. The trainer sets its own thread count.
# By default torchrun dies of SIGUSR1, and kills ranks that are still saving 30 s after any other signal.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
exec "${PYTHON:-$python}" -m torch.distributed.run --nproc-per-node "$ranks" "${rendezvous[@]}" -m megatron_rl train "$@"
