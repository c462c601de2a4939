"""Counts the bytes that a colocated weight sync's plan puts on each GPU's links. docs/weight-sync.md has the bounds."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from more_itertools import map_reduce

from megatron_rl.actor.holders import held_pieces
from megatron_rl.actor.sync_plan import Round, SyncLayout, plan_sync
from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import USUAL_GPU, known_device
from megatron_rl.runtime.memory import BUCKET_BYTES
from megatron_rl.runtime.stream_memory import sync_round_bytes
from megatron_rl.tools.plan.plan import plans_of
from megatron_rl.tools.plan.shapes import published_shape
from megatron_rl.workers.host import HostInfo
from megatron_rl.workers.server_placement import choose_parts
from rollout.sglang.destinations import beside_servers

type Transfer = tuple[int, int, int]
"""A sender, a receiver and a number of bytes."""


def links(recipe: str, overrides: Sequence[str], network_gb_s: float, nvlink_gb_s: float) -> dict[str, float]:
    """The speeds are those of one GPU's link, in one direction."""
    config = load_config(recipe, list(overrides), NO_DATA)
    device = known_device(config.cluster.gpu or USUAL_GPU)
    plans = plans_of(config, published_shape(config.model.source), device).values()
    plan = next(each for each in plans if not each.config.is_supervised)
    run_spec = plan.resolve(plan.config, plan.ranks)
    rollout = run_spec.config.rollout
    places = (divmod(rank, config.cluster.gpus_per_node) for rank in range(plan.ranks))
    hosts = [HostInfo(f"node {node}", 1, str(gpu)) for node, gpu in places]
    placed = choose_parts(rollout, hosts, plan.ranks)
    servers = [[rank for part in parts for rank in part.colocated_ranks] for parts in placed]
    layout = SyncLayout(
        model=run_spec.model,
        dtype=run_spec.dtype,
        parallel=run_spec.config.parallel,
        nodes=[host.address for host in hosts],
        destinations=beside_servers(servers, [rollout.ep] * len(servers)),
        round_bytes=sync_round_bytes(run_spec, BUCKET_BYTES),
        quantized=run_spec.quantized,
    )
    start = time.process_time()
    rounds = plan_sync(layout).rounds
    planning = time.process_time() - start
    steps = [list(step(each)) for each in rounds for step in (gathering, forwarding)]
    network, nvlink = busiest_links((transfer for step in steps for transfer in step), layout.nodes)
    least_network, least_nvlink = least_bytes(layout, rollout.tp)
    # A step ends when its slowest link is done.
    by_step = (busiest_links(step, layout.nodes) for step in steps)
    seconds = sum(max(across / network_gb_s, within / nvlink_gb_s) for across, within in by_step) / 1e9
    return {
        "model_gb": sum(bucket.nbytes for each in rounds for bucket in each) / 1e9,
        "rounds": len(rounds),
        "network_gb": network / 1e9,
        "nvlink_gb": nvlink / 1e9,
        "least_network_gb": least_network / 1e9,
        "least_nvlink_gb": least_nvlink / 1e9,
        "busiest_over_least": max(network, nvlink) / max(least_network, least_nvlink),
        "estimated_link_seconds": seconds,
        "planning_cpu_seconds": planning,
    }


def gathering(buckets: Round) -> Iterator[Transfer]:
    for bucket in buckets:
        for gather in bucket.gathers:
            pairs = zip(bucket.shards, gather.sources, strict=True)
            yield from ((source, gather.rank, shard.nbytes) for shard, source in pairs if source != gather.rank)


def forwarding(buckets: Round) -> Iterator[Transfer]:
    for bucket in buckets:
        for gather in bucket.gathers:
            yield from ((gather.rank, rank, bucket.nbytes) for rank in gather.forwards_to)


def busiest_links(transfers: Iterable[Transfer], nodes: Sequence[str]) -> tuple[int, int]:
    """The most bytes in one direction of one GPU's network port, and of one GPU's NVLink."""
    network: Counter[tuple[int, str]] = Counter()
    nvlink: Counter[tuple[int, str]] = Counter()
    for sender, receiver, nbytes in transfers:
        link = nvlink if nodes[sender] == nodes[receiver] else network
        link[sender, "out"] += nbytes
        link[receiver, "in"] += nbytes
    return max(network.values(), default=0), max(nvlink.values(), default=0)


def least_bytes(layout: SyncLayout, engine_tp: int) -> tuple[float, float]:
    """Lower bounds of `busiest_links`, for any sync in which a node receives only what it lacks, and that once.

    A server rank is taken to need only its own slice of a tensor, although SGLang wants to be given all of it.
    """
    assert layout.destinations
    model = layout.model.architecture
    sizes: Counter[tuple[frozenset[int], int | None]] = Counter()
    in_fp8 = {part for name in layout.quantized for part in layout.model.table[name].parts}
    for part, pieces in held_pieces(model, layout.parallel, len(layout.nodes)).items():
        for each in pieces:
            sizes[each.holders, part.expert] += each.size * (1 if part in in_fp8 else layout.dtype.itemsize)
    network = []
    nvlink = []
    for node, destinations in map_reduce(layout.destinations, lambda each: layout.nodes[each.rank]).items():
        ranks = {rank for rank, name in enumerate(layout.nodes) if name == node}
        node_lacks = 0.0
        ranks_lack = 0.0
        for (holders, expert), nbytes in sizes.items():
            shares = {each.rank: 1 / engine_tp for each in destinations}
            if model.experts and expert is not None:
                loading = [
                    each for each in destinations if expert * each.ep_size // model.experts.count == each.ep_rank
                ]
                shares = {each.rank: each.ep_size / engine_tp for each in loading}
            ranks_lack += nbytes * sum(share for rank, share in shares.items() if rank not in holders)
            if ranks.isdisjoint(holders):
                node_lacks += nbytes * min(1, sum(shares.values()))
        network.append(node_lacks / len(ranks))
        nvlink.append((ranks_lack - node_lacks) / len(destinations))
    return max(network), max(nvlink)
