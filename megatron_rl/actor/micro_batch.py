"""A pack as one rank sees it, on its device."""

from functools import cached_property

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_rl.actor.kernels import Kernel, attention_kernel, offsets
from megatron_rl.batching.packs import Pack
from megatron_rl.batching.shards import shard_pack
from moe.architecture import Architecture
from moe.rope import Rotation


class MicroBatch(PackedSeqParams):
    """Travels as Megatron's `packed_seq_params`, which reaches every layer, also when it is recomputed."""

    def __init__(self, pack: Pack, model: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        lengths = [len(segment.rows) for segment in pack.segments]
        bounds = offsets(lengths, device)
        super().__init__("thd", bounds, bounds, bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
        self._model, self._device, self._dtype = model, device, dtype
        context, tensor = parallel_state.get_context_parallel_group(), parallel_state.get_tensor_model_parallel_group()
        self._shard = shard_pack(pack, context.rank(), context.size())
        self.tokens = self._on_device(pack.tokens[self._shard.rows]).long()
        self.positions = self._on_device(pack.positions[self._shard.rows])
        # Under sequence parallelism a router sees only its tensor rank's slice of the rows.
        self.router_weights = self._on_device(pack.router_weights[self._shard.rows]).chunk(tensor.size())[tensor.rank()]

    @cached_property
    def rotate(self) -> Rotation:
        return Rotation(self._model.rope, self.positions, self._dtype)

    @cached_property
    def attend(self) -> Kernel:
        return attention_kernel(self._shard.spans, self._model, self._device, self._dtype)

    def target(self, field: str) -> Tensor:
        """One field of `packs.TARGET`, for the tokens that this rank predicts."""
        return self._on_device(self._shard.targets[field])

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self._device)
