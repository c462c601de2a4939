"""Checks of the ranks themselves: their libraries, their shared folder and their collectives."""

import socket
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.actor.compat import import_megatron
from megatron_rl.tools.doctor.checkup import CheckFailed
from megatron_rl.tools.doctor.installation import installed_versions
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.host import Host
from megatron_rl.workers.worker import Worker
from moe.errors import first_few

_TIMED_BYTES = 32 << 20


def check_ranks(workers: WorkerGroup) -> str:
    nodes = workers.probe_hosts(_identity)
    first, versions = nodes[0]
    for node, own in nodes:
        if differing := [name for name in own if own[name] != versions[name]]:
            name = differing[0]
            raise CheckFailed(
                f"{name} is {own[name] or 'missing'} on {node}, but {versions[name] or 'missing'} on {first}"
            )
    workers.probe_ranks(_load_megatron)
    devices = Counter(each.name or "CPU" for each in workers.hardware())
    names = list(dict.fromkeys(node for node, _ in nodes))
    return f"{', '.join(f'{count} x {name}' for name, count in devices.items())}, on {first_few(names)}"


def check_shared_folder(workers: WorkerGroup, scratch: Path) -> str:
    (scratch / "sign").write_text("here")
    if blind := [*filter(None, workers.probe_hosts(_unless_writable, scratch))]:
        raise CheckFailed(
            f"{first_few(sorted(set(blind)))} cannot use {scratch.parent}. All nodes must share the run folder"
        )
    return f"every process reads and writes in {scratch.parent}"


def check_collectives(workers: WorkerGroup) -> str:
    wrong, seconds, backends = zip(*workers.probe_ranks(_collectives), strict=True)
    for rank, names in enumerate(wrong):
        if names:
            raise CheckFailed(f"rank {rank} got wrong values from {', '.join(names)}")
    if workers.ranks == 1:
        return f"right on {backends[0]}, with only one rank"
    return f"right on {backends[0]}; all_reduce sums {_TIMED_BYTES / max(seconds) / 1e9:.2g} GB/s"


def _identity(_: Host) -> tuple[str, dict[str, str | None]]:
    return socket.gethostname(), installed_versions()


def _load_megatron(worker: Worker) -> None:
    import_megatron(worker.device)


def _unless_writable(_: Host, scratch: Path) -> str | None:
    """Its node's name, if it fails."""
    with suppress(OSError), (scratch / "sign").open("r+") as sign:
        if sign.read() == "here":
            return None
    return socket.gethostname()


def _collectives(worker: Worker) -> tuple[list[str], float, str]:
    """Each rank holds one row of a table that all know, so each can work out what it should get."""
    worker.connect()
    rank = worker.placement.rank
    ranks = worker.placement.ranks
    table = (torch.arange(ranks * ranks, device=worker.device) % 251 + 1).view(ranks, ranks).float()
    own = table[rank]
    dist.all_reduce(summed := own.clone())
    dist.broadcast(copied := own.clone(), 0)
    dist.all_gather(gathered := [*torch.zeros_like(table)], own)
    dist.reduce_scatter(share := own.new_zeros(1), [*own.clone().split(1)])
    dist.all_to_all_single(exchanged := torch.zeros_like(own), own)
    results = {
        "all_reduce": (summed, table.sum(0)),
        "broadcast": (copied, table[0]),
        "all_gather": (torch.stack(gathered), table),
        "reduce_scatter": (share[0], table.sum(0)[rank]),
        "all_to_all": (exchanged, table[:, rank]),
    }
    if ranks > 1:
        passed = torch.zeros_like(own)
        ring = [dist.P2POp(dist.isend, own, (rank + 1) % ranks), dist.P2POp(dist.irecv, passed, (rank - 1) % ranks)]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
        results["send"] = passed, table[rank - 1]
    wrong = [name for name, pair in results.items() if not torch.equal(*pair)]
    return wrong, _all_reduce_seconds(worker.device), str(dist.get_backend())


def _all_reduce_seconds(device: torch.device) -> float:
    """The second of two, since the first sets up buffers."""
    block = torch.zeros(_TIMED_BYTES // 4, device=device)
    for _ in range(2):
        start = time.perf_counter()
        dist.all_reduce(block)
        block[0].item()  # Waits for the device.
    return time.perf_counter() - start
