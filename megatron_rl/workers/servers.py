"""Starts SGLang servers on the job's hosts, or attaches to the user's."""

import os
import random
import secrets
from collections.abc import Collection, Sequence
from itertools import chain, product
from operator import itemgetter
from pathlib import Path

from more_itertools import map_reduce

from megatron_rl.config.cluster import LauncherConfig
from megatron_rl.config.reward import EvaluationConfig
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.host import HostInfo
from megatron_rl.workers.readers import ReplyReaders
from megatron_rl.workers.server_args import require_sglang, server_arguments
from megatron_rl.workers.server_placement import ServerPart, choose_parts
from moe.reader import WeightReader
from rollout.sglang.client import Server, ServerLostError
from rollout.sglang.engine import EngineSettings, SGLangEngine
from rollout.sglang.model import RANDOM_WEIGHTS, reads_weight_files
from rollout.sglang.process import ServerPlan
from rollout.sglang.replies import ReplyReader
from rollout.types import Sampling


def place_servers(rollout: RolloutConfig, host_infos: Sequence[HostInfo], ranks: int) -> list[tuple[ServerPart, ...]]:
    """The parts of each server that the run starts. Raises if they do not fit, or if SGLang is not installed."""
    if not rollout.starts_servers:
        return []
    require_sglang(host_infos[0].gpu is not None)
    return choose_parts(rollout, host_infos, ranks)


def open_sglang(
    run_spec: RunSpec, workers: WorkerGroup, logs: Path, sync_folder: Path, step: int, for_training: bool = False
) -> SGLangEngine:
    """`step` is the last step that the run has made. The servers that this starts stop when `workers` closes.

    In training a sync overwrites their weights. So at most the first reads the checkpoint, to verify that sync.
    """
    config = run_spec.config
    rollout = config.rollout
    can_read = rollout.starts_servers and reads_weight_files(run_spec.model)
    files_verify_sync = can_read and not step and _loads_what_is_sent(run_spec)
    settings = EngineSettings(
        model=run_spec.model,
        dtype=run_spec.dtype,
        transport=run_spec.sync_transport,
        sync_folder=sync_folder,
        max_batch=rollout.max_batch,
        timeout_seconds=rollout.timeout_seconds,
        hang_seconds=rollout.hang_seconds,
        collective_seconds=config.parallel.timeout_seconds / 2,  # It must fail before the ranks that wait for it do.
        loaded_starting_weights=files_verify_sync,
        offload=run_spec.offload,
        needs_routes=config.router.replay == "rollout",
        reply_reader=_reply_reader(config.launcher, rollout),
        max_restarts=rollout.max_restarts,
        replaces_servers=for_training,
        warm_ups=_warm_ups(rollout, config.evaluation if config.data.eval else None, config.needs_sampling_mask),
    )
    if rollout.urls:
        key = os.environ.get("SGLANG_API_KEY")
        return SGLangEngine([Server(url, key, replicas=rollout.dp) for url in rollout.urls], settings)
    with_checkpoint = 0
    if can_read and not for_training:
        with_checkpoint = rollout.engines
    elif files_verify_sync:
        with_checkpoint = 1
    processes = _ServerProcesses(run_spec, workers, logs, step, with_checkpoint)
    engine = SGLangEngine(list(processes.start(range(rollout.engines)).values()), settings, processes)
    processes.with_checkpoint = 0  # A server that is replaced gets its weights from a sync.
    return engine


def _warm_ups(rollout: RolloutConfig, evaluation: EvaluationConfig | None, with_mask: bool) -> list[Sampling]:
    """One short sample in each way that the run will sample. Its second token needs a decoding step."""
    top_k = 2 if with_mask else rollout.top_k  # The server's limit on a sampling mask is not known yet.
    samplings = [Sampling(2, rollout.temperature, top_p=rollout.top_p, top_k=top_k, for_training=with_mask)]
    if evaluation:
        samplings.append(Sampling(2, evaluation.temperature, top_p=evaluation.top_p, top_k=evaluation.top_k))
    return [sampling for sampling in samplings for _ in range(rollout.dp)]  # A server's replicas take turns.


def _reply_reader(launcher: LauncherConfig, rollout: RolloutConfig) -> ReplyReader:
    if launcher.name != "ray":
        return ReplyReaders(rollout.timeout_seconds, rollout.hang_seconds)
    from megatron_rl.workers.ray_readers import RayReplyReaders

    return RayReplyReaders(rollout.timeout_seconds, rollout.hang_seconds)


def _loads_what_is_sent(run_spec: RunSpec) -> bool:
    if run_spec.adapter and run_spec.adapter.source:  # The servers read only its base.
        return False
    # SGLang normalises such a head where it arrives: on the CPU from disk, but on the GPU from a sync.
    rounds_differently = run_spec.model.architecture.norm_head and run_spec.hardware.on_gpu
    return not rounds_differently and WeightReader(run_spec.model).is_stored_as(run_spec.dtype)


class _ServerProcesses:
    """A server has one process group on each of its nodes. The hosts know these parts by numbers of their own."""

    def __init__(self, run_spec: RunSpec, workers: WorkerGroup, logs: Path, step: int, with_checkpoint: int) -> None:
        # With equal seeds, servers that split a group would sample alike, and a restarted one would repeat its draws.
        self._seeds = random.Random(f"{run_spec.config.trainer.seed} {step}")
        self._rollout = run_spec.config.rollout
        self._workers = workers
        self._logs = logs
        self._host_infos = workers.host_infos()
        self._placements = place_servers(self._rollout, self._host_infos, workers.ranks)
        self._nodes = len(self._placements[0])
        # A server's endpoints replace its weights, so only this run may call them.
        self._api_key = secrets.token_urlsafe(24)
        gpu_gib = min(workers.gpu_gib()) if run_spec.engine_shares_gpus else None
        self._arguments = server_arguments(run_spec, gpu_gib, self._nodes).with_fixed(api_key=self._api_key)
        self.with_checkpoint = with_checkpoint
        """Servers with a number below this load the checkpoint as they start. The others have random weights."""

    def failures(self) -> dict[int, Exception]:
        """When one part dies, the others soon follow. Which was first cannot be told, so all have their say."""
        by_part = sorted(self._workers.server_failures().items())
        by_server = map_reduce(by_part, lambda failure: failure[0] // self._nodes, itemgetter(1))
        return {number: _joined(failures) for number, failures in by_server.items()}

    def start(self, numbers: Collection[int]) -> dict[int, Server]:
        """A server's part on its first node chooses the address at which the other parts meet it."""
        seeds = {number: self._seeds.randrange(2**31) for number in numbers}
        first = self._start_parts({(number, 0): self._plan(number, 0, seeds[number]) for number in numbers})
        urls = {number: first[number * self._nodes] for number in numbers}
        if others := list(product(numbers, range(1, self._nodes))):
            self._start_parts({(n, node): self._plan(n, node, seeds[n], urls[n]) for n, node in others})
        return {number: self._server(number, url) for number, url in urls.items()}

    def stop(self, number: int) -> None:
        self._workers.stop_servers(range(number * self._nodes, (number + 1) * self._nodes))

    def _start_parts(self, plans: dict[tuple[int, int], ServerPlan]) -> dict[int, str]:
        by_host: list[dict[int, ServerPlan]] = [{} for _ in self._host_infos]
        for (number, node), plan in plans.items():
            by_host[self._placements[number][node].host][number * self._nodes + node] = plan
        return self._workers.start_servers(by_host)

    def _server(self, number: int, url: str) -> Server:
        colocated_ranks = tuple(rank for part in self._placements[number] for rank in part.colocated_ranks)
        return Server(url, self._api_key, colocated_ranks, replicas=self._rollout.dp)

    def _plan(self, number: int, node: int, seed: int, url: str | None = None) -> ServerPlan:
        parts = self._placements[number]
        host_info = self._host_infos[parts[node].host]
        parts_there = sum(self._address(part) == host_info.address for part in chain.from_iterable(self._placements))
        arguments = self._arguments.with_fixed(random_seed=seed, node_rank=node)
        return ServerPlan(
            name=f"engine {number} on node {node}" if node else f"engine {number}",
            host=host_info.address,
            gpus=parts[node].gpus,
            threads=max(1, host_info.cores * self._nodes // (parts_there * self._rollout.tp)),
            log=self._logs / (f"engine-{number}-node-{node}.log" if node else f"engine-{number}.log"),
            arguments=arguments if number < self.with_checkpoint else arguments.with_fixed(**RANDOM_WEIGHTS),
            nodes=tuple(map(self._address, parts)) if self._nodes > 1 else (),
            url=url,
        )

    def _address(self, part: ServerPart) -> str:
        return self._host_infos[part.host].address


def _joined(failures: Sequence[Exception]) -> Exception:
    """One error for a server's failed parts. A refusal of its arguments comes alone, since it explains the rest."""
    if refusal := next((each for each in failures if not isinstance(each, ServerLostError)), None):
        return refusal
    failures[0].args = ("\n".join(map(str, failures)),)
    return failures[0]
