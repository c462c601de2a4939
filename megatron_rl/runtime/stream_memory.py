"""The size of a weight sync's rounds, and the memory that they take on a rank."""

import math
from dataclasses import dataclass
from functools import cached_property

from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.run_spec import RunSpec
from moe.fp8 import SCRATCH_BYTES
from rollout.weight_source import fp8_entries

_USUAL_ROUNDS = 16
_LARGEST_ROUND = 8  # In buckets of the weight stream.
_MERGE_BYTES_PER_VALUE = 12  # In fp32, beside a merged slice: the update, the slice, and how far it has moved.
_DELTA_TENSORS = 6  # A tensor's old values, a mask, and 64-bit positions for up to two thirds of its values.


def sync_round_bytes(run_spec: RunSpec, bucket_bytes: int) -> int:
    """The most that a rank receives in one round of a sync to SGLang.

    Each round costs a call to every rank and a request to every server, so a large model takes large rounds.
    """
    model_bytes = sum(stored.size for stored in run_spec.model.table.values()) * run_spec.dtype.itemsize
    return min(max(model_bytes // _USUAL_ROUNDS, bucket_bytes), _LARGEST_ROUND * bucket_bytes)


def sync_bytes(run_spec: RunSpec) -> int:
    """The size of the whole model as a server gets it."""
    return sum(
        sum(entry.nbytes for entry in fp8_entries(stored))
        if name in run_spec.quantized
        else stored.size * stored.dtype(run_spec.dtype).itemsize
        for name, stored in run_spec.model.table.items()
    )


@dataclass(frozen=True)
class StreamMemory:
    run_spec: RunSpec
    bucket_bytes: int

    def peak(self, parallel: ParallelConfig) -> int:
        """What a weight sync needs beside the weights. An export needs no more."""
        run_spec = self.run_spec
        largest, largest_joined = self._largest_tensors
        # The engine loads one round while the next is made, for which other ranks' pieces arrive.
        held_elsewhere = 1 - 1 / (parallel.pp * max(parallel.tp, parallel.ep * parallel.etp))
        if run_spec.fp8_layout:
            # A round is measured in FP8. Slices arrive unquantised, and whole tensors leave as quantised copies.
            held_elsewhere *= run_spec.dtype.itemsize
        rounds = 2 + held_elsewhere
        if run_spec.adapter and not self._gathers_each_bucket_once:  # As many merged pieces leave.
            rounds += held_elsewhere
        merging = 0
        if run_spec.adapter:  # A tensor's merged parts exist beside their join.
            in_slice = (run_spec.dtype.itemsize + _MERGE_BYTES_PER_VALUE) * self._largest_adapted_slice(parallel)
            merging = max(largest_joined, in_slice)
        quantizing = 0
        if run_spec.quantized:  # A tensor exists unquantised, beside its merged slices or its rounded copy.
            quantizing = SCRATCH_BYTES + 2 * self._largest_quantized
        scratch = largest_joined + max(merging, quantizing)  # A tensor is quantised only once it is merged.
        if run_spec.sync_transport == "delta":  # A round also exists as deltas, before and after they are joined.
            rounds = max(4, rounds)
            scratch = max(scratch, _DELTA_TENSORS * largest)
        return round(rounds * max(self._round_bytes, largest)) + scratch

    @property
    def _gathers_each_bucket_once(self) -> bool:
        """Whether all receivers take the same round, and one of them gathers each of its buckets for the others.

        A rank then either receives a bucket's pieces or sends its own, so one allowance covers both directions.
        """
        config = self.run_spec.config
        return self.run_spec.sync_transport == "ipc" and config.cluster.nodes == 1 and config.rollout.ep == 1

    @cached_property
    def _round_bytes(self) -> int:
        if self.run_spec.config.rollout.engine != "sglang":  # The embedded engine takes a bucket at a time.
            return self.bucket_bytes
        return sync_round_bytes(self.run_spec, self.bucket_bytes)

    @cached_property
    def _largest_tensors(self) -> tuple[int, int]:
        """The bytes of the largest tensor, and of the largest that is joined from several parts."""
        tensors = self.run_spec.model.table.values()
        itemsize = self.run_spec.dtype.itemsize
        joined = max((stored.size for stored in tensors if len(stored.parts) > 1), default=0)
        return itemsize * max(stored.size for stored in tensors), itemsize * joined

    @cached_property
    def _largest_quantized(self) -> int:
        """The bytes of the largest tensor that is quantised, before it is."""
        run_spec = self.run_spec
        return run_spec.dtype.itemsize * max(run_spec.model.table[name].size for name in run_spec.quantized)

    def _largest_adapted_slice(self, parallel: ParallelConfig) -> int:
        """The values in the largest slice of one matrix that a rank merges an adapter into. 0 without an adapter."""
        sizes = [0]
        for size, is_split, in_expert in self._adapted_matrices:
            tensor_ranks = parallel.etp if in_expert else parallel.tp
            sizes.append(size // tensor_ranks if is_split else size)
        return max(sizes)

    @cached_property
    def _adapted_matrices(self) -> set[tuple[int, bool, bool]]:
        adapter = self.run_spec.adapter
        if adapter is None:
            return set()
        return {
            (math.prod(shape), bool(parameter.split), part.expert is not None)
            for parameter in self.run_spec.model.architecture.parameters()
            for part, shape in parameter.parts.items()
            if part in adapter.factors
        }
