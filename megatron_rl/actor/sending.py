"""The actor's calls that give its weights out: for a weight sync, an export, or an adapter's files."""

import uuid
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.actor import weights
from megatron_rl.actor.head import Head
from megatron_rl.actor.network import Network
from megatron_rl.actor.weight_stream import WeightExchange, WeightStream
from megatron_rl.runtime.run_spec import RunSpec
from moe.merge_error import MergeMeter, MergeSums
from moe.reader import PartReader
from moe.weights import Bucket, tensors_with
from rollout.weight_source import Allocate, Destinations, FlatBucket


class SendingNetwork(Network):
    """The driver reaches these methods through `ActorWeights` and `ActorGroup`. weight_stream.py moves the tensors."""

    def __init__(self, run_spec: RunSpec, device: torch.device, head: Head, reader: PartReader) -> None:
        super().__init__(run_spec, device, head, reader)
        model = run_spec.model
        has_bf16_matrices = run_spec.config.rollout.quantization == "bf16"
        self._merge_meter = MergeMeter(torch.bfloat16 if has_bf16_matrices else run_spec.engine_dtype)
        merge = self._merged if self._adapter else None
        frozen = model.table.keys() - tensors_with(model.table, run_spec.changing_parts).keys()
        self._stream = WeightStream(self._model_slices, model.table, run_spec.dtype, device, merge, frozen)
        self._exchange = WeightExchange(self._model_slices, run_spec, merge, frozen)
        self._frozen_version = uuid.uuid4().hex

    def bucket_count(self) -> int:
        return len(self._stream)

    def weight_changes(self) -> tuple[int, list[str], str] | None:
        """Rank 0 says how many buckets training changes, which tensors they hold, and the version of the others."""
        stream = self._stream
        if dist.get_rank() > 0 or stream.changing_buckets == len(stream):
            return None
        return stream.changing_buckets, stream.changing_names, self._frozen_version

    def weight_bucket(self, number: int) -> Bucket:
        self._prepare_to_send(number)
        return self._stream.bucket(number)

    def plan_sync(self, nodes: Sequence[str], destinations: Destinations) -> None:
        self._exchange.plan_for(nodes, destinations)

    def sync_rounds(self, only_changing: bool) -> int:
        plan = self._exchange.plan
        return plan.changing_rounds if only_changing else len(plan.rounds)

    def sync_round(self, number: int, allocate: Allocate) -> FlatBucket:
        self._prepare_to_send(number)
        return self._exchange.run_round(number, allocate)

    def merge_sums(self) -> MergeSums:
        """Of this rank's share in the last stream of weights. No two ranks count the same values."""
        return self._merge_meter.read()

    def adapter_bucket_count(self) -> int:
        return len(self._adapter_stream)

    def adapter_bucket(self, number: int) -> Bucket:
        """The adapter's factors, under the names of `Adapter.table`."""
        self._offloaded_weights.restore()
        return [(name, values.to("cpu", copy=True)) for name, values in self._adapter_stream.bucket(number)]

    @cached_property
    def _adapter_stream(self) -> WeightStream:
        assert self._adapter and self._run_spec.adapter
        self._offloaded_weights.restore()
        return WeightStream(self._adapter.slices, self._run_spec.adapter.table(), torch.float32, self._device)

    def _prepare_to_send(self, number: int) -> None:
        self._optimizer.finish_gather()
        self._offloaded_weights.restore()
        if number == 0:
            self._merge_meter.reset()

    def _merged(self, base: weights.ParameterSlice, is_counted: bool = True) -> Tensor:
        """A slice with the adapter's update. Of the replicas that merge it in a sync, one counts in `merge_sums`."""
        assert self._adapter
        return self._adapter.merged(base, self._merge_meter if is_counted else None)

    def _mark_frozen_weights_changed(self) -> None:
        """The next weight sync then sends the frozen tensors too, which it otherwise leaves out."""
        self._frozen_version = uuid.uuid4().hex
