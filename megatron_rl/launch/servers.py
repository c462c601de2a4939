"""Places SGLang servers on the job's hosts and starts them, or attaches to the user's."""

import os
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import batched, chain, cycle, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.blueprint import Blueprint
from megatron_rl.config.schema import RolloutConfig
from megatron_rl.errors import ConfigError
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.host import Site
from moe.reader import WeightReader
from rollout.sglang.client import Server
from rollout.sglang.engine import Settings, SGLangEngine
from rollout.sglang.model import model_settings
from rollout.sglang.process import ServerPlan, check_arguments

_CONTEXT_MARGIN = 8  # SGLang keeps the last few positions of its context for itself.
_COLOCATED_MEMORY_SHARE = 0.6


class Placement(NamedTuple):
    host: int
    gpus: tuple[str, ...]
    neighbours: tuple[int, ...]


def place_servers(rollout: RolloutConfig, sites: Sequence[Site], ranks: int) -> list[Placement]:
    """Nodes take turns, so that servers spread evenly. A server's GPUs are all on one node."""
    if not rollout.starts_servers:
        return []
    _require_sglang(sites[0].gpu is not None)
    by_node = [list(_slots(rollout, sites, ranks, node)) for node in dict.fromkeys(site.address for site in sites)]
    slots = [slot for slot in chain.from_iterable(zip_longest(*by_node)) if slot]
    if sites[0].gpu is None:
        return list(islice(cycle(slots), rollout.engines))
    if len(slots) < rollout.engines:
        spare = sum(len(site.spare_gpus) for site in sites)
        supply = f"the trainer has {ranks}" if rollout.placement == "colocated" else f"the trainer leaves {spare} spare"
        raise ConfigError(
            f"{rollout.engines} {rollout.placement} engines need {rollout.tp} GPUs each, on one node. That fits "
            f"{len(slots)} times, since {supply}. Change rollout.engines, rollout.tp or the number of trainer ranks"
        )
    return slots[: rollout.engines]


def _slots(rollout: RolloutConfig, sites: Sequence[Site], ranks: int, node: str) -> Iterator[Placement]:
    hosts, tp = [host for host, site in enumerate(sites) if site.address == node], rollout.tp
    if sites[0].gpu is None:
        dedicated = len(sites) > ranks
        yield from (Placement(host, (), (host,) * tp) for host in hosts if not dedicated or host >= ranks)
    elif rollout.placement == "colocated":
        for team in batched(hosts, tp):
            if len(team) == tp:
                yield Placement(team[0], tuple(str(sites[host].gpu) for host in team), team)
    else:
        for host in hosts:
            yield from (Placement(host, gpus, ()) for gpus in batched(sites[host].spare_gpus, tp) if len(gpus) == tp)


def open_sglang(blueprint: Blueprint, workers: WorkerGroup, logs: Path, sync_folder: Path) -> SGLangEngine:
    """Servers that we start stop when `workers` closes."""
    config, rollout = blueprint.config, blueprint.config.rollout
    settings = Settings(
        model=blueprint.model,
        dtype=blueprint.dtype,
        route=blueprint.sync_route,
        sync_folder=sync_folder,
        max_batch=rollout.max_batch,
        timeout_seconds=rollout.timeout_seconds,
        collective_seconds=config.parallel.timeout_seconds,
        same_start=rollout.starts_servers and _loads_what_is_sent(blueprint),
        needs_routes=config.router.replay == "rollout",
    )
    if rollout.urls:
        return SGLangEngine([Server(url, os.environ.get("SGLANG_API_KEY")) for url in rollout.urls], settings)

    def check_processes() -> None:
        for failure in chain.from_iterable(workers.on_hosts("server_failures")):
            raise failure

    return SGLangEngine(_start_servers(blueprint, workers, logs), settings, check_processes)


def check_server_args(blueprint: Blueprint) -> None:
    """For a job that starts later, in this same environment."""
    if (rollout := blueprint.config.rollout).starts_servers:
        _require_sglang(blueprint.hardware.on_gpu)
        if rollout.server_args:
            check_arguments(_fixed_arguments(blueprint, 0) | {"api_key": "-"}, rollout.server_args)


def _require_sglang(on_gpu: bool) -> None:
    if find_spec("sglang") is None:
        extra = "sglang" if on_gpu else "sglang-cpu"
        raise ConfigError(f"rollout.engine=sglang needs SGLang. In the checkout, run: scripts/setup.sh {extra}")


def _loads_what_is_sent(blueprint: Blueprint) -> bool:
    # SGLang normalises such a head where it arrives: on the CPU from disk, but on the GPU from a sync.
    rounds_differently = blueprint.model.architecture.norm_head and blueprint.hardware.on_gpu
    return not rounds_differently and WeightReader(blueprint.model).is_stored_as(blueprint.dtype)


def _start_servers(blueprint: Blueprint, workers: WorkerGroup, logs: Path) -> list[Server]:
    rollout, sites = blueprint.config.rollout, workers.on_hosts("site")
    placements = place_servers(rollout, sites, workers.ranks)
    servers_on = Counter(sites[placement.host].address for placement in placements)
    # A server's endpoints replace its weights, so only this run may call them.
    api_key = secrets.token_urlsafe(24)
    plans: list[list[ServerPlan]] = [[] for _ in sites]
    for number, placement in enumerate(placements):
        site = sites[placement.host]
        plan = ServerPlan(
            name=f"engine {number}",
            host=site.address,
            gpus=placement.gpus,
            threads=max(1, site.cores // (servers_on[site.address] * rollout.tp)),
            log=logs / f"engine-{number}.log",
            fixed=_fixed_arguments(blueprint, number) | {"api_key": api_key},
            defaults=_default_arguments(blueprint),
            extra=rollout.server_args,
        )
        plans[placement.host].append(plan)
    urls = [iter(each) for each in workers.call("start_servers", [(each,) for each in plans])]
    return [Server(next(urls[placement.host]), api_key, placement.neighbours) for placement in placements]


def _fixed_arguments(blueprint: Blueprint, number: int) -> dict[str, Any]:
    config = blueprint.config
    return model_settings(blueprint.model, blueprint.precision) | {
        "dtype": str(blueprint.dtype).removeprefix("torch."),
        "tp_size": config.rollout.tp,
        "ep_size": config.rollout.ep,
        "skip_tokenizer_init": True,
        "enable_memory_saver": blueprint.offload and blueprint.hardware.on_gpu,
        # With equal seeds, servers that split a group would sample the same responses.
        "random_seed": (config.trainer.seed * config.rollout.engines + number) % 2**31,
    }


def _default_arguments(blueprint: Blueprint) -> dict[str, Any]:
    rollout = blueprint.config.rollout
    return {
        "context_length": blueprint.model.architecture.max_positions + _CONTEXT_MARGIN,
        "max_running_requests": rollout.max_batch,
        "mem_fraction_static": _COLOCATED_MEMORY_SHARE if blueprint.engine_shares_gpus else None,
        "enable_return_routed_experts": blueprint.records_routes,
        "sleep_on_idle": True,  # Or each of its ranks spins on a core while the trainer works.
        "log_level_http": "warning",
    }
