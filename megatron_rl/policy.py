"""The model being trained, as the driver sees it: one object, however many ranks hold it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.algorithms.totals import combine
from megatron_rl.batching.packs import Example, make_packs
from megatron_rl.blueprint import Blueprint
from megatron_rl.launch.group import WorkerGroup
from moe.weights import Bucket
from moe.writer import write_model
from rollout.types import Floats, Outlet, Sample, WeightSource


class Policy:
    def __init__(self, blueprint: Blueprint, workers: WorkerGroup) -> None:
        self._blueprint, self._workers = blueprint, workers
        workers.on_ranks("start_actor", blueprint)
        self._data_ranks: list[int] = workers.on_ranks("actor.data_parallel_rank")

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        """Take one optimizer step, and return its metrics."""
        results = self._on_packs("actor.update", examples)
        sums = combine(rank_sums for _, rank_sums in results)
        norm, tokens = results[0][0], sums["tokens"]
        metrics = {
            "train/tokens": tokens,
            "train/loss": sums["loss"],
            "train/grad_norm": norm,
            "train/entropy": sums["entropy"] / tokens,
            "train/skipped": int(not math.isfinite(norm)),
        }
        if "kl" in sums:
            metrics["train/kl"] = sums["kl"] / tokens
        if sums["mismatch_tokens"]:
            metrics["mismatch/kl"] = sums["mismatch"] / sums["mismatch_tokens"]
            metrics["mismatch/max"] = sums["mismatch_peak"]
        return metrics | {name: value for name, value in sums.items() if name.startswith("router/")}

    def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        """Each response token's log-prob, at the rollout temperature."""
        lengths = [len(sample.response_ids) for sample in samples]
        flat = np.full(sum(lengths), np.nan, np.float32)
        for rank in self._on_packs("actor.log_probs", [*map(Example, samples, lengths)]):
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

    def _on_packs(self, method: str, examples: Sequence[Example]) -> list[Any]:
        packs = make_packs(examples, self._blueprint.packing)
        return self._workers.call(method, [(packs[rank],) for rank in self._data_ranks])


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
