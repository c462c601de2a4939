"""A pack as one rank sees it, on its device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.actor.delta_kernels import PackedDelta
from megatron_rl.actor.fused import FusedRotation
from megatron_rl.actor.kernels import kernel_in_parts, offsets, split_spans
from megatron_rl.actor.teacher_kl import TeacherKL
from megatron_rl.actor.transfers import to_device
from megatron_rl.algorithms.objectives import only_gradient
from megatron_rl.batching.packs import Pack
from megatron_rl.batching.shards import Span, has_whole_sequences, shard_pack
from moe.architecture import Architecture
from rollout.sampling_mask import SamplingMask


@dataclass(eq=False)
class PackState:
    """What a rank remembers of a pack during a step. Its first pass over the pack is always the old policy's."""

    pack: Pack
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    teacher_kl: Callable[["MicroBatch"], TeacherKL] | None = None
    """Set on the last stage, once a teacher has run over the pack."""
    routed_layers: set[int] = field(default_factory=set)
    """The MoE layers that have routed this pack. Here and below, MoE layers are numbered among themselves."""
    old_routes: dict[int, Tensor] = field(default_factory=dict)
    old_log_scores: dict[int, Tensor] = field(default_factory=dict)
    shifts: dict[int, Tensor] = field(default_factory=dict)
    """How far each row's old experts' log-scores had moved in the latest pass."""
    other_stages_shift: Tensor | float = 0.0


class MicroBatch(PackedSeqParams):
    """A pack's tensors. It is Megatron's `packed_seq_params`, which reaches every layer, even in recomputation."""

    def __init__(
        self, state: PackState, model: Architecture, device: torch.device, dtype: torch.dtype, counts_load: bool = False
    ) -> None:
        """With `counts_load`, routers add this pass to the update's expert load and losses even without gradients."""
        self.state = state
        self.counts_load = counts_load
        self._pack = state.pack
        super().__init__("thd")  # Megatron's layers read only the format. Our attention modules lay the pack out.
        self._model = model
        self._device = device
        self._context_group = parallel_state.get_context_parallel_group()
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._shard = shard_pack(self._pack, self._context_group.rank(), self.context_ranks)
        self.has_whole_sequences = has_whole_sequences(self._pack, self.context_ranks)
        self.span_parts: list[Sequence[Span]] = split_spans(self._shard.spans, len(self._pack.tokens))
        # Under sequence parallelism a router sees only its tensor rank's slice of the rows.
        self._router_rows = np.split(self._shard.rows, self._tensor_group.size())[self._tensor_group.rank()]
        self.tokens, self.positions, self.router_weights, self.segment_bounds = to_device(
            device,
            self._pack.tokens[self._shard.rows].astype(np.int64),
            self._pack.positions[self._shard.rows],
            self._pack.router_weights[self._router_rows],
            offsets([len(segment.rows) for segment in self._pack.segments]),
        )
        self._made: dict[Hashable, Any] = {}
        # Each is made on first use, and then shared by the layers with the same RoPE or the same kind of attention.
        self.rotations = cache(partial(FusedRotation, positions=self.positions, dtype=dtype))
        # On one rank, a group's size limits the copies of its prompt, and keeping them spares a recomputation.
        keeps_copies = self.context_ranks == 1 and not self._pack.shares_within_episode
        parts = [self._shard.spans] if keeps_copies else self.span_parts
        self.kernels = cache(partial(kernel_in_parts, parts, device, dtype))
        self.delta_kernels = cache(partial(PackedDelta, self._pack.segments, self._shard.gathered_at, device))

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when this key was first asked for."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    @cached_property
    def engine_routes(self) -> Tensor | None:
        """The engine's routes, as `[router rows, MoE layers, top_k]`. Padding rows hold nothing of use."""
        routes = self._pack.routes
        return None if routes is None else to_device(self._device, routes[self._router_rows].astype(np.int16))[0]

    def input(self, field: str) -> Tensor:
        """A named input field, for the tokens that this rank is fed. batching/examples.py describes the fields."""
        return self.once(field, lambda: to_device(self._device, self._pack.inputs[field][self._shard.rows])[0])

    def target(self, field: str) -> Tensor:
        """A named target field, for the tokens that this rank predicts. Every caller gets the same tensor."""
        return self._targets[field]

    @cached_property
    def _targets(self) -> dict[str, Tensor]:
        """All the target fields travel together, and only to a stage that asks for one."""
        targets = self._shard.targets
        names = targets.dtype.names or ()
        return dict(zip(names, to_device(self._device, *(targets[name] for name in names)), strict=True))

    @cached_property
    def _response_sizes(self) -> Tensor:
        return to_device(self._device, np.bincount(self._pack.targets["response"], minlength=1))[0]

    @cached_property
    def _example_places(self) -> tuple[int, Tensor]:
        """The number of the pack's examples, and the place among them of each target's."""
        examples = np.unique(self._pack.targets["example"])
        return len(examples), to_device(self._device, examples.searchsorted(self._shard.targets["example"]))[0]

    def sampling_mask(self) -> SamplingMask | None:
        """The ids that each of this rank's targets was drawn from, if top-k or top-p has limited them."""
        mask = self._pack.sampling_mask
        numbers = self._shard.target_numbers
        return mask if mask is None or numbers is None else mask.take(numbers)

    def response_lengths(self) -> Tensor:
        """The number of trained tokens in each target's response. In a branching episode, each sequence is one."""
        return self._response_sizes[self.target("response").long()]

    def response_mean(self, values: Tensor) -> Tensor:
        """Each target's mean over its response, whose other tokens may lie on other context ranks."""
        responses = self.target("response").long()
        lengths = self._response_sizes
        # In fp64, since GSPO clips within a few parts in 10,000.
        sums = values.new_zeros(len(lengths), dtype=torch.float64).index_add_(0, responses, values.detach().double())
        if self._context_group.size() > 1:
            dist.all_reduce(sums, group=self._context_group)
        return (sums / lengths)[responses].float()

    def example_sums(self, values: Tensor) -> Tensor:
        """The sum over each of the pack's examples, in their order in the mini-batch, and in fp64.

        Every context rank gets the whole sums, with the gradient of its own targets.
        """
        examples, places = self._example_places
        own = values.new_zeros(examples, dtype=torch.float64).index_add(0, places, values.double())
        total = own.detach().clone()
        if self.context_ranks > 1 and examples:
            dist.all_reduce(total, group=self._context_group)
        return total + only_gradient(own)

    @property
    def context_ranks(self) -> int:
        return int(self._context_group.size())

    def own_shift(self) -> Tensor:
        """Each router row's shift, summed over this rank's layers."""
        return sum(self.state.shifts.values(), torch.zeros_like(self.router_weights))

    def router_shift(self) -> Tensor:
        """Each target's mean shift over all MoE layers, at the row that predicts it."""
        assert self._model.experts
        total = self.own_shift() + self.state.other_stages_shift
        if self._tensor_group.size() > 1:
            total = gather_from_sequence_parallel_region(total, group=self._tensor_group)
        return total[self.target("row")] / len(self._model.experts.layers)
