"""A pack as one rank sees it, on its device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.actor.delta_kernels import PackedDelta
from megatron_rl.actor.kernels import attention_kernel, kernel_in_parts, offsets
from megatron_rl.actor.teacher_kl import TeacherKL
from megatron_rl.algorithms.objectives import only_gradient
from megatron_rl.batching.packs import Pack
from megatron_rl.batching.shards import shard_pack
from moe.architecture import Architecture
from moe.rope import Rotation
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
    is_in_update: bool = False
    """Set while a pack that needs no backward pass makes an update's forward pass, whose expert load counts."""


class MicroBatch(PackedSeqParams):
    """A pack's tensors. It is Megatron's `packed_seq_params`, which reaches every layer, even in recomputation."""

    def __init__(self, state: PackState, model: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.state = state
        self._pack = state.pack
        lengths = [len(segment.rows) for segment in self._pack.segments]
        bounds = offsets(lengths, device)
        super().__init__("thd", bounds, bounds, bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
        self._model = model
        self._device = device
        self._context_group = parallel_state.get_context_parallel_group()
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._shard = shard_pack(self._pack, self._context_group.rank(), self._context_group.size())
        self.tokens = self._on_device(self._pack.tokens[self._shard.rows]).long()
        self.positions = self._on_device(self._pack.positions[self._shard.rows])
        # Under sequence parallelism a router sees only its tensor rank's slice of the rows.
        self._router_rows = np.split(self._shard.rows, self._tensor_group.size())[self._tensor_group.rank()]
        self.router_weights = self._on_device(self._pack.router_weights[self._router_rows])
        # Each is made on first use, and then shared by the layers with the same RoPE or the same kind of attention.
        self.rotations = cache(partial(Rotation, positions=self.positions, dtype=dtype))
        kernel = kernel_in_parts if self._pack.shares_within_episode else attention_kernel
        self.kernels = cache(partial(kernel, self._shard.spans, device, dtype))
        self.delta_kernels = cache(partial(PackedDelta, self._pack.segments, self._shard.gathered_at, device))

    @cached_property
    def engine_routes(self) -> Tensor | None:
        """The engine's routes, as `[router rows, MoE layers, top_k]`. Padding rows hold nothing of use."""
        routes = self._pack.routes
        return None if routes is None else self._on_device(routes[self._router_rows].astype(np.int16))

    def input(self, field: str) -> Tensor:
        """A named input field, for the tokens that this rank is fed. batching/examples.py describes the fields."""
        return self._on_device(self._pack.inputs[field][self._shard.rows])

    def target(self, field: str) -> Tensor:
        """A named target field, for the tokens that this rank predicts."""
        return self._on_device(self._shard.targets[field])

    def sampling_mask(self) -> SamplingMask | None:
        """The ids that each of this rank's targets was drawn from, if top-k or top-p has limited them."""
        mask = self._pack.sampling_mask
        numbers = self._shard.target_numbers
        return mask if mask is None or numbers is None else mask.take(numbers)

    def response_lengths(self) -> Tensor:
        """The number of trained tokens in each target's response. In a branching episode, each sequence is one."""
        return self._on_device(np.bincount(self._pack.targets["response"], minlength=1))[self.target("response").long()]

    def response_mean(self, values: Tensor) -> Tensor:
        """Each target's mean over its response, whose other tokens may lie on other context ranks."""
        responses = self.target("response").long()
        lengths = np.bincount(self._pack.targets["response"], minlength=1)
        # In fp64, since GSPO clips within a few parts in 10,000.
        sums = values.new_zeros(len(lengths), dtype=torch.float64).index_add_(0, responses, values.detach().double())
        if self._context_group.size() > 1:
            dist.all_reduce(sums, group=self._context_group)
        return (sums / self._on_device(lengths))[responses].float()

    def example_sums(self, values: Tensor) -> Tensor:
        """The sum over each of the pack's examples, in their order in the mini-batch, and in fp64.

        Every context rank gets the whole sums, with the gradient of its own targets.
        """
        examples = np.unique(self._pack.targets["example"])
        places = self._on_device(examples.searchsorted(self._shard.targets["example"]))
        own = values.new_zeros(len(examples), dtype=torch.float64).index_add(0, places, values.double())
        total = own.detach().clone()
        if self.context_ranks > 1 and len(examples):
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

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self._device)
