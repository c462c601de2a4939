"""One rank of the policy. The driver calls the public methods on all ranks together, through `ActorGroup`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_rl.actor import weights
from megatron_rl.actor.async_save import AsyncSave
from megatron_rl.actor.checkpoint import RankState
from megatron_rl.actor.critic import build_critic
from megatron_rl.actor.distill_loss import distill_loss
from megatron_rl.actor.groups import init_process_groups
from megatron_rl.actor.head import Head
from megatron_rl.actor.loss import policy_loss
from megatron_rl.actor.micro_batch import MicroBatch, PackState
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.network import Network
from megatron_rl.actor.passes import TokenValues, pack_states, reports_tokens
from megatron_rl.actor.router import Router, finish_router_update, router_losses
from megatron_rl.actor.shared_base import SharedBase
from megatron_rl.actor.teacher import RankTeacher
from megatron_rl.actor.weight_stream import WeightExchange, WeightStream
from megatron_rl.algorithms.preference import LossGradient
from megatron_rl.algorithms.totals import Metrics
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.checkpoints.files import Manifest
from megatron_rl.checkpoints.reader import CheckpointReader, open_weights
from megatron_rl.checkpoints.state import read_header
from megatron_rl.checkpoints.tensors import TensorReader
from megatron_rl.runtime.head_chunks import head_chunk_tokens
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.routers import RouterSums
from moe.merge_error import MergeMeter, MergeSums
from moe.opening import open_model
from moe.weights import Bucket, Part, tensors_with
from rollout.weight_source import Allocate, Destinations, FlatBucket


class Actor(Network):
    def __init__(self, run_spec: RunSpec, device: torch.device) -> None:
        config = run_spec.config
        model = run_spec.model
        temperature = 1.0 if config.is_supervised else config.rollout.temperature
        head = Head(model.architecture, temperature, head_chunk_tokens(run_spec), run_spec.precision)
        init_process_groups(run_spec)
        # These come first, so that each has left the GPU again before the policy needs the room.
        self._teachers = {
            n: RankTeacher(run_spec.for_teacher(each), device, head) for n, each in run_spec.teachers.items()
        }
        reader = open_weights(model)
        super().__init__(run_spec, device, head, reader)
        self._routers = [module for stage in self._stages for module in stage.modules() if isinstance(module, Router)]
        for router in self._routers:
            router.start_training(config.router, Part("router_bias", router.layer) in run_spec.frozen)
        self._mini_batches: list[list[PackState]] = []
        has_bf16_matrices = config.rollout.quantization == "bf16"
        self._merge_meter = MergeMeter(torch.bfloat16 if has_bf16_matrices else run_spec.engine_dtype)
        merge = self._merged if self._adapter else None
        frozen = model.table.keys() - tensors_with(model.table, run_spec.changing_parts).keys()
        self._stream = WeightStream(self._model_slices, model.table, run_spec.dtype, device, merge, frozen)
        self._exchange = WeightExchange(self._model_slices, run_spec, merge, frozen)
        self._frozen_version = uuid.uuid4().hex
        self._has_reference = config.algorithm.needs_reference
        stages = build_stages(run_spec, device) if self._has_reference and not self._adapter else []
        self._reference = [stage.requires_grad_(False).eval() for stage in stages]
        self._reference_slices = weights.parameter_slices(self._reference, run_spec)
        weights.load(self._reference_slices, reader)
        if self._adapter and self._has_reference and self._starts_from_adapter:
            self._adapter.copy_to_reference()
        shared = SharedBase(self._model_slices, self._offloaded_weights) if self._adapter else None
        self.critic = build_critic(run_spec, device, reader, shared)
        self._save: AsyncSave | None = None

    def offload(self, keep_weights: bool) -> None:
        """Free the device. Whatever needs a tensor next brings it back."""
        assert self._save is None
        reference = [each.parameter for each in self._held_reference()]
        self._offload(keep_weights, reference, with_weights=[router.start_weight for router in self._routers])
        if self.critic:
            self.critic.offload()

    def close(self) -> None:
        super().close()
        if self.critic:
            self.critic.close()

    def data_parallel_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    def pipeline_rank(self) -> int:
        return int(parallel_state.get_pipeline_model_parallel_rank())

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
        self._exchange.aim_at(nodes, destinations)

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

    def log_probs(self, batch: RankBatch) -> TokenValues:
        self._offloaded_weights.restore()
        scores = self._token_values(self._stages, batch)
        self.router_sums()  # This pass must not count in the next update's router metrics.
        return scores

    def reference_log_probs(self, batch: RankBatch) -> TokenValues:
        self._wake(gradients=False)
        with self._reference_stages() as stages:
            return self._token_values(stages, batch)

    def reset_reference(self, and_optimizer: bool) -> None:
        """Copy the policy's weights into the reference model."""
        assert self._save is None
        if self._adapter:
            self._adapter.copy_to_reference()
        else:
            for own, reference in zip(self._slices, self._reference_slices, strict=True):
                reference.values.copy_(own.values)
        if and_optimizer:
            self._optimizer.reset_state()

    def use_base_as_reference(self) -> None:
        assert self._adapter
        self._adapter.clear_reference()

    def begin_step(self, mini_batches: Sequence[RankBatch]) -> None:
        """Take the step's packs, and make the passes that need the weights as they are now."""
        self._mini_batches = [pack_states(batch) for batch in mini_batches]
        for number, teacher in self._teachers.items():
            teacher.score([state for state in chain(*self._mini_batches) if state.pack.teacher == number])
        self._wake(gradients=True)
        needs_reference = self._has_reference and self._run_spec.config.algorithm.needs_reference_in_loss
        for number, mini_batch in enumerate(self._mini_batches):
            if needs_reference:
                with self._reference_stages() as stages:
                    for state, _, logprobs in self._forward(stages, mini_batch):
                        state.reference_logprobs = logprobs
            if number > 0:  # The first mini-batch's own forward pass is the old policy's.
                for state, _, logprobs in self._forward(self._stages, mini_batch):
                    state.old_logprobs = logprobs

    def response_sums(self, number: int, examples: int) -> np.ndarray:
        """This rank's part of each example's log-prob: by the policy as it is, and by the reference."""
        sums = np.zeros((2, examples))
        for state, owners, values in self._forward(self._stages, self._mini_batches[number], "example"):
            for row, logprobs in zip(sums, (values, state.reference_logprobs), strict=True):
                assert logprobs is not None
                row += np.bincount(owners.cpu().numpy(), logprobs.cpu().numpy(), examples)
        return sums if reports_tokens() else np.zeros_like(sums)

    def forward_backward(self, number: int, is_first: bool, mpo: LossGradient | None) -> tuple[float, Metrics]:
        """Compute the loss and gradient of a mini-batch. Returns the gradient's norm, and sums for the metrics."""
        config = self._run_spec.config
        mini_batch = self._mini_batches[number]
        if config.router.shift_weighting and config.parallel.pp > 1 and not is_first:
            self._sum_shifts_over_stages(mini_batch)

        def loss(batch: MicroBatch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            logprobs, entropy, teacher_kl = output
            total, sums = policy_loss(logprobs, entropy, batch, config.algorithm, config.method, config.router, mpo)
            if not config.teacher:
                return total, sums
            distilled, teacher_sums = distill_loss(logprobs, teacher_kl, batch, config)
            return total + distilled, sums | teacher_sums | {"loss": sums["loss"] + distilled.detach()}

        norm, sums = self._forward_backward(mini_batch, loss)
        return norm, sums | router_losses(self._routers)

    def router_sums(self) -> list[RouterSums]:
        """Complete after a step's first `forward_backward`, when every pack has had its first pass."""
        self._optimizer.finish_gather()
        return [router.take_sums() for router in self._routers]

    def optimizer_step(self, rate: float | None) -> None:
        """Apply the last gradient at this rate, or drop it."""
        assert self._save is None
        if rate is not None:
            self._optimizer.step(rate)
        finish_router_update(self._routers, applied=rate is not None)

    def end_step(self) -> bool:
        """Drop the step's packs, and return whether the weights are still finite. This also ends their gathering."""
        self._mini_batches = []
        for teacher in self._teachers.values():
            teacher.offload_head()
        return self.is_finite() and (self.critic is None or self.critic.is_finite())

    def begin_save(self, checkpoint: Path) -> None:
        self._wake(gradients=False)
        critics = self.critic.state().shards_to_save() if self.critic else []
        self._save = AsyncSave(checkpoint, [*self._state().shards_to_save(), *critics])

    def has_saved(self) -> bool:
        return self._save is None or self._save.is_done()

    def end_save(self) -> Manifest | str:
        assert self._save
        save = self._save
        self._save = None
        return save.end()

    def load(self, checkpoint: Path, updates: int | None, critic_updates: int | None, reference: bool = True) -> None:
        """The counts are of the updates that each optimizer remembers. With None, it takes only its master weights."""
        self._wake(gradients=False)
        self._frozen_version = uuid.uuid4().hex  # The checkpoint may be from before a tensor was frozen.
        if self._adapter and self._has_reference and reference:
            if TensorReader(checkpoint).has_kind("reference"):
                self._adapter.copy_to_reference()  # This only makes the tensors that are then read into.
            elif not self._starts_from_adapter:
                self._adapter.clear_reference()  # A rollback may go back before the first reset.
        self._state().load(checkpoint, updates, reference)
        if self.critic:
            self.critic.state().load(checkpoint, critic_updates)

    def load_merged(self, checkpoint: Path) -> None:
        """The model is this adapter's merged export. Take what that has rounded away into the master weights.

        Parameters in the export's type stay as they are. A second merge may differ from the first in the last bit,
        and the first sync is checked against the export's bits.
        """
        self._wake(gradients=False)
        self._frozen_version = uuid.uuid4().hex
        if self._run_spec.dtype != torch.float32:
            weights.load_masters(self._slices, self._optimizer.shards(), CheckpointReader(open_model(checkpoint)))
        elif read_header(checkpoint).dtype != "float32":
            weights.load(self._slices, CheckpointReader(open_model(checkpoint)))

    @property
    def _starts_from_adapter(self) -> bool:
        return bool(self._run_spec.adapter and self._run_spec.adapter.source)

    @cached_property
    def _adapter_stream(self) -> WeightStream:
        assert self._adapter and self._run_spec.adapter
        self._offloaded_weights.restore()
        return WeightStream(self._adapter.slices, self._run_spec.adapter.table(), torch.float32, self._device)

    @contextmanager
    def _reference_stages(self) -> Iterator[list[nn.Module]]:
        """With LoRA these are the policy's own stages, whose adapters and routers act as the reference's meanwhile."""
        if not self._adapter:
            yield self._reference
            return
        try:
            yield [stage.eval() for stage in self._stages]
        finally:
            for stage in self._stages:
                stage.train()

    def _prepare_to_send(self, number: int) -> None:
        self._optimizer.finish_gather()
        self._offloaded_weights.restore()
        if number == 0:
            self._merge_meter.reset()

    def _merged(self, base: weights.ParameterSlice, is_counted: bool = True) -> Tensor:
        """A slice with the adapter's update. Of the replicas that merge it in a sync, one counts in `merge_sums`."""
        assert self._adapter
        return self._adapter.merged(base, self._merge_meter if is_counted else None)

    def _held_reference(self) -> list[weights.ParameterSlice]:
        return self._adapter.reference_slices() if self._adapter else self._reference_slices

    def _state(self) -> RankState:
        return RankState(self._run_spec, self._slices, self._held_reference(), self._optimizer, self._routers)

    def _sum_shifts_over_stages(self, mini_batch: Sequence[PackState]) -> None:
        """The loss needs every stage's router shift, and only activations travel down a pipeline."""
        self._forward(self._stages, mini_batch)
        for state in mini_batch:
            own = self._micro_batch(state).own_shift()
            total = own.clone()
            dist.all_reduce(total, group=parallel_state.get_pipeline_model_parallel_group())
            state.other_stages_shift = total - own
