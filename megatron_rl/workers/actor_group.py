"""The driver's typed calls to the Megatron actors. Each runs the `Actor` method of its name on all ranks.

The methods travel by name, because the driver never imports Megatron.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.preference import LossGradient
from megatron_rl.algorithms.totals import Metrics, combine
from megatron_rl.batching.examples import Example
from megatron_rl.batching.rank_batches import RankBatch, split_over_ranks
from megatron_rl.checkpoints.files import Manifest
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.routers import RouterSums
from megatron_rl.workers.group import WorkerGroup
from moe.merge_error import merge_error
from moe.weights import Bucket
from rollout.types import Floats, Sample
from rollout.weight_source import Changes, Destinations, RankLocation, WeightSender

_log = logging.getLogger(__name__)


class Gradient(NamedTuple):
    """What the driver learns of one forward and backward pass over a mini-batch."""

    norm: float
    sums: Metrics
    """The figures for the metrics, summed over all tokens on all ranks."""


class ActorGroup:
    def __init__(self, run_spec: RunSpec, workers: WorkerGroup) -> None:
        """Starts an actor on each rank, in place of any that is there."""
        self._workers = workers
        self._packing = run_spec.packing
        self._has_adapter = run_spec.adapter is not None
        self._logged_kernels: set[str] = set()
        workers.on_ranks("start_actor", run_spec)
        self._data_parallel_ranks: list[int] = workers.on_ranks("actor.data_parallel_rank")

    def split(self, examples: Sequence[Example]) -> list[RankBatch]:
        """Each rank's part of a mini-batch. The ranks of one data-parallel replica get the same part."""
        batches = split_over_ranks(examples, self._packing)
        return [batches[replica] for replica in self._data_parallel_ranks]

    def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        return self._forward("actor.log_probs", samples)

    def reference_log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        return self._forward("actor.reference_log_probs", samples)

    def critic_values(self, samples: Sequence[Sample]) -> list[Floats]:
        return self._forward("actor.critic.values", samples)

    def begin_step(self, mini_batches: Sequence[Sequence[RankBatch]]) -> None:
        self._workers.call("actor.begin_step", [(own,) for own in zip(*mini_batches, strict=True)])

    def response_sums(self, mini_batch: int, examples: int) -> np.ndarray:
        return np.asarray(self._workers.on_ranks("actor.response_sums", mini_batch, examples)).sum(0)

    def forward_backward(self, mini_batch: int, is_first: bool, mpo: LossGradient | None) -> Gradient:
        return _gradient(self._workers.on_ranks("actor.forward_backward", mini_batch, is_first, mpo))

    def router_sums(self) -> list[RouterSums]:
        return list(chain.from_iterable(self._workers.on_ranks("actor.router_sums")))

    def optimizer_step(self, rate: float | None) -> None:
        self._workers.on_ranks("actor.optimizer_step", rate)

    def update_critic(self, mini_batch: Sequence[RankBatch], rate: float) -> Gradient:
        return _gradient(self._workers.call("actor.critic.update", [(own, rate) for own in mini_batch]))

    def end_step(self) -> bool:
        return all(self._workers.on_ranks("actor.end_step"))

    def log_new_kernels(self) -> None:
        """Name each attention kernel once. Transformer Engine chooses for each pack, so a later step may add one."""
        used = set(chain.from_iterable(self._workers.on_ranks("attention_kernels")))
        if new := used - self._logged_kernels:
            _log.info("Attention: %s", ", ".join(sorted(new)))
            self._logged_kernels |= new

    def reset_reference(self, and_optimizer: bool) -> None:
        self._workers.on_ranks("actor.reset_reference", and_optimizer)

    def use_base_as_reference(self) -> None:
        self._workers.on_ranks("actor.use_base_as_reference")

    def adapter_factors(self) -> dict[str, Tensor]:
        """All factors of the policy's adapter, under the names of `Adapter.table`."""
        buckets = range(self._workers.on_ranks("actor.adapter_bucket_count")[0])
        return dict(chain.from_iterable(self._workers.on_ranks("actor.adapter_bucket", each)[0] for each in buckets))

    def merge_error(self) -> float | None:
        """With LoRA, the share of the update that an engine's type loses, as of the last weight sync or export."""
        return merge_error(self._workers.on_ranks("actor.merge_sums")) if self._has_adapter else None

    def offload(self, keep_weights: bool) -> None:
        self._workers.on_ranks("actor.offload", keep_weights)

    def begin_save(self, checkpoint: Path) -> None:
        self._workers.on_ranks("actor.begin_save", checkpoint)

    def has_saved(self) -> list[bool]:
        return self._workers.on_ranks("actor.has_saved")

    def end_save(self) -> list[Manifest | str]:
        return self._workers.on_ranks("actor.end_save")

    def load(self, checkpoint: Path, updates: int | None, critic_updates: int | None, reference: bool = True) -> None:
        self._workers.on_ranks("actor.load", checkpoint, updates, critic_updates, reference)

    def load_merged(self, checkpoint: Path) -> None:
        self._workers.on_ranks("actor.load_merged", checkpoint)

    def _forward(self, method: str, samples: Sequence[Sample]) -> list[Floats]:
        """One figure for each sampled token, put back in the order of the samples."""
        lengths = [sample.size for sample in samples]
        figures = np.full(sum(lengths), np.nan, np.float32)
        batches = self.split([Example(sample, sample.size) for sample in samples])
        for indices, values in chain.from_iterable(self._workers.call(method, [(own,) for own in batches])):
            figures[indices] = values
        return np.split(figures, np.cumsum(lengths)[:-1])


def _gradient(by_rank: Sequence[tuple[float, Metrics]]) -> Gradient:
    """Every rank knows the whole norm."""
    return Gradient(by_rank[0][0], combine(sums for _, sums in by_rank))


class ActorWeights:
    """The actors' current weights, as `rollout.weight_source.RankWeights`."""

    def __init__(self, workers: WorkerGroup, buckets: int | None = None) -> None:
        """With `buckets`, these are only the tensors that training changes, which fill that many buckets."""
        self._workers = workers
        self._buckets = buckets

    def __len__(self) -> int:
        return self._buckets or int(self._workers.on_ranks("actor.bucket_count")[0])

    def changes(self) -> Changes | None:
        found = self._workers.on_ranks("actor.weight_changes")[0]
        if found is None:
            return None
        buckets, names, frozen_version = found
        return Changes(ActorWeights(self._workers, buckets), names, frozen_version)

    def __iter__(self) -> Iterator[Bucket]:
        for number in range(len(self)):
            yield self._workers.on_ranks("actor.weight_bucket", number)[0]

    def rank_locations(self) -> list[RankLocation]:
        return list(map(RankLocation, self._nodes(), self._workers.on_ranks("actor.pipeline_rank")))

    def open_senders(self, sender: WeightSender, destinations: Destinations) -> list[Any]:
        return self._workers.on_ranks("open_sender", sender, self._nodes(), destinations)

    def join_senders(self) -> None:
        self._workers.on_ranks("sender.join")

    def rounds(self) -> int:
        return int(self._workers.on_ranks("actor.sync_rounds", self._buckets is not None)[0])

    def advance_senders(self, number: int | None) -> list[Any]:
        return self._workers.on_ranks("sender.advance", number)

    def close_senders(self) -> None:
        self._workers.on_ranks("sender.close")

    def _nodes(self) -> list[str]:
        return [info.address for info in self._workers.on_ranks("host_info")]
