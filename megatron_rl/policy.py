"""The model being trained, as the driver sees it: one object, however many ranks hold it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.algorithms.totals import combine
from megatron_rl.batching.packs import Example, Pack, make_packs
from megatron_rl.blueprint import Blueprint
from megatron_rl.checkpoints.state import State
from megatron_rl.collapse import Verdict
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.tracking.metrics import update_metrics
from megatron_rl.tracking.routers import LayerFigures, layer_figures, summarise
from moe.errors import EngineError
from moe.weights import Bucket
from moe.writer import write_model
from rollout.types import Floats, Outlet, Sample, WeightSource

type Judge = Callable[[Mapping[str, float]], Verdict]
"""Sees an update's metrics before it is applied."""


class Report(NamedTuple):
    metrics: dict[str, float]
    routers: LayerFigures
    verdict: Verdict
    """On the last update that was tried."""
    finite: bool
    """Whether the weights still are."""


class Policy:
    def __init__(self, blueprint: Blueprint, workers: WorkerGroup) -> None:
        self._blueprint, self._workers = blueprint, workers
        workers.on_ranks("start_actor", blueprint)
        self._data_ranks: list[int] = workers.on_ranks("actor.data_parallel_rank")
        self._updates = 0
        """Those that were applied."""

    def state(self) -> State:
        return {"updates": self._updates}

    def restore(self, state: State) -> None:
        self._updates = state["updates"]

    def train(self, mini_batches: Sequence[Sequence[Example]], judge: Judge = lambda _: "apply") -> Report:
        """One update for each mini-batch, in each epoch. A gradient that is not finite is never applied."""
        replays = self._blueprint.config.router.replay == "rollout"
        if replays and any(example.sample.routes is None for example in chain.from_iterable(mini_batches)):
            raise EngineError(
                "router.replay=rollout needs routes, and the engine gave none that are valid. Some of SGLang's MoE "
                "kernels record none: run it with moe_runner_backend=triton"
            )
        by_rank = zip(*map(self._packs, mini_batches), strict=True)
        self._workers.call("actor.begin_step", [(packs,) for packs in by_rank])
        norms, sums = [], []
        for update in range(self._blueprint.config.algorithm.epochs * len(mini_batches)):
            results = self._workers.on_ranks("actor.backward", update % len(mini_batches), update == 0)
            norms.append(results[0][0])
            sums.append(combine(rank_sums for _, rank_sums in results))
            if update == 0:
                routers = layer_figures(chain.from_iterable(self._workers.on_ranks("actor.router_tallies")))
            verdict, rate = judge(update_metrics(norms[-1:], sums[-1]) | summarise(routers)), self._rate()
            applied = verdict == "apply" and math.isfinite(norms[-1])
            self._workers.on_ranks("actor.apply", rate if applied else None)
            self._updates += applied
            if verdict == "rollback":
                break
        finite = all(self._workers.on_ranks("actor.end_step"))
        return Report(
            update_metrics(norms, combine(sums)) | summarise(routers) | {"train/lr": rate}, routers, verdict, finite
        )

    def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        """Each response token's log-prob, at the rollout temperature."""
        lengths = [len(sample.response_ids) for sample in samples]
        flat = np.full(sum(lengths), np.nan, np.float32)
        packs = self._packs([*map(Example, samples, lengths)])
        for rank in self._workers.call("actor.log_probs", [(each,) for each in packs]):
            for indices, values in rank:
                flat[indices] = values
        return np.split(flat, np.cumsum(lengths)[:-1])

    def weights(self) -> WeightSource:
        return _Weights(self._workers)

    def offload(self, keep_weights: bool) -> None:
        self._workers.on_ranks("actor.offload", keep_weights)

    def export(self, target: Path) -> None:
        model = self._blueprint.model
        write_model(target, self.weights(), model.config, self._blueprint.dtype, companions=model.path)

    def _rate(self) -> float:
        settings = self._blueprint.config.optimizer
        return settings.lr * min(1.0, (self._updates + 1) / max(settings.warmup_updates, 1))

    def _packs(self, examples: Sequence[Example]) -> list[list[Pack]]:
        """For each rank."""
        packs = make_packs(examples, self._blueprint.packing)
        return [packs[rank] for rank in self._data_ranks]


class _Weights:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def __len__(self) -> int:
        return int(self._workers.on_ranks("actor.bucket_count")[0])

    def __iter__(self) -> Iterator[Bucket]:
        for number in range(len(self)):
            yield self._workers.on_ranks("actor.weight_bucket", number)[0]

    def open_outlets(self, outlet: Outlet) -> list[Any]:
        return self._workers.on_ranks("open_outlet", outlet)

    def on_outlets(self, method: str, *arguments: Any) -> list[Any]:
        return self._workers.on_ranks(f"outlet.{method}", *arguments)
