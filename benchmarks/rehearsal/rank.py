"""Takes one rank through a run's start and two steps, with the real driver-side policy and the real actor."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from megatron_rl.actor.network import Network
from megatron_rl.batching.examples import Passes
from megatron_rl.batching.planning import round_up
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.checkpoints import reader
from megatron_rl.policy import teachers
from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import RankPlacement, Worker
from moe.routing import route_dtype
from rollout.sampling_mask import SamplingMask
from rollout.types import Sample

from .collectives import Call
from .dispatch import fake_gpu_tensors
from .fake_group import FakeGroup, Objects
from .meter import METER
from .peers import AbsentTeacher, ShapeReader, evenly_loaded_experts, neighbours_sending
from .weight_sync import sync_to_servers, syncs_to_servers

_PROMPT_TOKENS = 16  # Short, so that nearly every row of a pack reaches the output head.


@dataclass(frozen=True, kw_only=True)
class Job:
    run_spec: RunSpec
    ranks: int
    pack_tokens: int
    longest_sample: int
    copies_adapter: bool
    """Whether the run's reference model comes to hold a copy of the adapter."""


@dataclass
class Outcome:
    calls: list[Call]
    sent: Objects
    figures: dict[str, Any] = field(default_factory=dict)


class _OneOfMany(InProcess):
    """The driver's view of the one rank that is rehearsed. An idle rank gets empty packs, as in an uneven step."""

    def __init__(self, worker: Worker, is_idle: bool) -> None:
        super().__init__(worker)
        self._is_idle = is_idle

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if method == "actor.data_parallel_rank":
            return [0]
        if self._is_idle:
            arguments = tree_map_only(RankBatch, _emptied, arguments)
        results = super().call(method, arguments)
        if method in ("actor.forward_backward", "actor.critic.update"):  # The driver divides by other ranks' sums too.
            results.append((None, {"tokens": 1.0, "loss": 0.0, "clipped": 0.0, "mismatch_tokens": 0.0}))
        return results


def _emptied(batch: RankBatch) -> RankBatch:
    return replace(batch, plans=[[] for _ in batch.plans], sequences={}, examples={}, first_indices={})


def rehearse_rank(job: Job, rank: int, received: Objects, load_only: bool = False) -> Outcome:
    """Only the first data-parallel replica gets tokens. A process can call this once."""
    run_spec = job.run_spec
    parallel = job.run_spec.config.parallel
    group = FakeGroup(rank, job.ranks, received)
    outcome = Outcome(group.calls, group.sent)
    is_idle = rank % (job.ranks // parallel.pp) >= parallel.tp * parallel.cp
    rows = run_spec.packing.pack_multiple if is_idle else _pack_rows(job)
    with (
        group.joined(),
        fake_gpu_tensors(group.run),
        evenly_loaded_experts(),
        neighbours_sending(rows // (parallel.tp * parallel.cp)),
        mock.patch.object(reader, "WeightReader", ShapeReader),
        mock.patch.object(teachers, "ServedTeacher", AbsentTeacher),
    ):
        workers = _OneOfMany(Worker(run_spec.config, RankPlacement(rank=rank, ranks=job.ranks)), is_idle)
        packing = replace(run_spec.packing, ranks=1, token_cap=_pack_rows(job))
        policy = Policy(replace(run_spec, packing=packing), workers)
        if not load_only:
            outcome.figures = {"rank": rank, **_run_steps(job, policy, workers.worker, group)}
    return outcome


def _run_steps(job: Job, policy: Policy, worker: Worker, group: FakeGroup) -> dict[str, Any]:
    config = job.run_spec.config
    peaks = {"load": METER.peak["gpu"]}

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        group.phase = name
        METER.peak["gpu"] = METER.live["gpu"]
        yield
        peaks[name] = METER.peak["gpu"]

    with phase("first step"):
        if job.copies_adapter:
            policy.actors.reset_reference(and_optimizer=False)
        _train(
            job.run_spec, policy, _samples(job, packs=config.parallel.pp), updates=min(2, config.algorithm.mini_batches)
        )
    with phase("weight sync"):
        _sync_weights(job, policy, worker)
    with phase("log-probs"):
        policy.log_probs(_samples(job, packs=config.parallel.pp))
    # Two packs for each stage: the second meets what the first has left, and a pipeline fills.
    packs = 2 * config.parallel.pp
    with phase("second step"), _work_of_gradients() as (work, by_operation):
        _train(job.run_spec, policy, _samples(job, packs), updates=1)
    packs *= max(1, len(config.teacher))
    host_peak = METER.peak["host"]  # A run without offload never makes the copies that follow.
    policy.offload(keep_weights=False)
    return {
        "peak_bytes": max(peaks.values()),
        "peak_bytes_by_phase": peaks,
        "bytes_after_offload": METER.live["gpu"],
        "host_peak_bytes": host_peak,
        "pack": {"tokens": _pack_rows(job), **{name: total // packs for name, total in work.items()}},
        "pack_bytes_by_operation": {name: total // packs for name, total in by_operation.most_common()},
    }


def _train(run_spec: RunSpec, policy: Policy, samples: Sequence[Sample], updates: int) -> None:
    """Each update takes all the samples. The first makes Adam's moments, and a second needs an old-policy pass."""
    if run_spec.teachers and run_spec.offload and run_spec.trains_on_engine:
        policy.offload(keep_weights=False)  # As after a rollout. Only a teacher's pass has another peak for it.
        METER.peak["gpu"] = METER.live["gpu"]
    # These groups of one have no advantage, which would spare them the passes that are to be rehearsed.
    examples = [replace(each, passes=Passes.BOTH) for each in chain(*policy.compute_advantages(samples).mini_batches)]
    policy.train([examples] * updates)


def _sync_weights(job: Job, policy: Policy, worker: Worker) -> None:
    """To SGLang's servers, or else to rank 0, as for the embedded engine and the export."""
    run_spec = job.run_spec
    if run_spec.offload:
        policy.offload(keep_weights=True)
    if syncs_to_servers(run_spec):
        sync_to_servers(run_spec, job.ranks, worker)
    else:
        for _ in policy.weights():
            pass
    if run_spec.offload:  # The passes that follow wake the rank.
        policy.offload(keep_weights=False)


@contextmanager
def _work_of_gradients() -> Iterator[tuple[Counter[str], Counter[str]]]:
    """The work inside Megatron's schedule, where it runs forward and backward passes, and its bytes by operation."""
    work = Counter(operations=0, bytes_moved=0, host_syncs=0)
    by_operation = Counter[str]()
    run = Network._run

    def metered_run(*args: Any) -> Any:
        before = METER.work.copy()
        bytes_before = METER.bytes_by_operation.copy()
        results = run(*args)
        if torch.is_grad_enabled():
            work.update(METER.work - before)
            by_operation.update(METER.bytes_by_operation - bytes_before)
        return results

    with mock.patch.object(Network, "_run", metered_run):
        yield work, by_operation


def _sample_rows(job: Job) -> tuple[int, int]:
    """How many samples fill a pack, and the rows of each."""
    together = 2 if job.run_spec.config.algorithm.trains_on_pairs else 1
    count = round_up(math.ceil(job.pack_tokens / job.longest_sample), together)
    multiple = job.run_spec.packing.pack_multiple
    return count, max(1, job.pack_tokens // count // multiple) * multiple


def _pack_rows(job: Job) -> int:
    return math.prod(_sample_rows(job))


def _samples(job: Job, packs: int) -> list[Sample]:
    """Enough for this many packs, or with teachers for this many of each."""
    own = _samples_of_one_teacher(job, packs)
    numbers = range(len(job.run_spec.config.teacher))
    return [replace(sample, data_source=str(number)) for number in numbers for sample in own] or own


def _samples_of_one_teacher(job: Job, packs: int) -> list[Sample]:
    """Each sample, or each pair, has a prompt of its own, so that all packs come out the same size."""
    run_spec = job.run_spec
    count, rows = _sample_rows(job)
    prompt = np.zeros(min(_PROMPT_TOKENS, rows), np.int32)
    response = np.zeros(rows + 1 - len(prompt), np.int32)  # Its last token is not fed.
    if run_spec.config.algorithm.trains_on_pairs:
        rejected = np.zeros(rows + 1, np.int32) if run_spec.packing.share_prompts else response
        pairs = range(count * packs // 2)
        return [Sample(number, prompt, reply, 0.0) for number in pairs for reply in (response, rejected)]
    if run_spec.config.is_supervised:
        return [Sample(number, prompt, response, 0.0) for number in range(count * packs)]
    routes = None
    experts = run_spec.model.architecture.experts
    if experts and run_spec.records_routes:
        routes = np.zeros((rows, len(experts.layers), experts.top_k), route_dtype(experts))
    logprobs = np.zeros(len(response), np.float32)
    mask = SamplingMask.from_lists([range(20)] * len(response)) if run_spec.config.needs_sampling_mask else None
    sample = Sample(0, prompt, response, 0.0, logprobs, routes=routes, sampling_mask=mask)
    return [replace(sample, group=number, reward=number % 2) for number in range(count * packs)]
