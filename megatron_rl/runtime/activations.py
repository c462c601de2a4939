"""A pack's memory: what its forward pass saves for the backward pass, and the scratch tensors on top of that.

The counts follow the tensors that each kernel makes. On GPUs they are tested against the rehearsal.
"""

import math
from dataclasses import dataclass

from megatron_rl.batching.shards import CPU_BLOCK_QUERIES
from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.run_spec import RunSpec
from moe.architecture import Architecture, Experts

_FP32 = 4
_CPU_SCRATCH_SHARE = 0.25  # The gradients in one layer, next to what it has saved.


def key_rows_a_token(run_spec: RunSpec, prompt: int, response: int, group: int) -> float:
    """A shared prompt's keys are gathered again for each response, or on a CPU for each block of short ones."""
    if not run_spec.packing.share_prompts or group == 1:
        return 1.0
    copies = group / (1 if run_spec.hardware.on_gpu else max(1, CPU_BLOCK_QUERIES // response))
    return 1 + copies * prompt / (prompt + group * response)


@dataclass(frozen=True)
class Activations:
    """Bytes on one rank, for one full pack. Experts are taken to be evenly loaded."""

    run_spec: RunSpec
    parallel: ParallelConfig
    pack_tokens: int
    key_rows: float

    @property
    def hidden_states(self) -> float:
        """One copy of them, as they pass between layers."""
        return self._values(self._model.hidden_size)

    def saved(self, layer: int) -> float:
        norms = 4 * self.hidden_states  # The input and the output of each.
        experts = self._model.experts_at(layer)
        if not experts:
            return norms + self._attention() + self._mlp(self._model.mlp_width)
        # A routed copy saves its input and the steps of SwiGLU, with the product before and after the router's gate.
        steps = 6 if self.run_spec.use_te else 4
        routed = self._routed_hidden(experts) + steps * self._values(experts.top_k * experts.width)
        router = 4 * self._rows * experts.count * _FP32
        return norms + self._attention() + self._mlp(experts.shared_width) + routed + router + self._stacked(experts)

    def scratch(self, layer: int) -> float:
        """The most that the layer's forward or backward pass holds beyond what it has saved."""
        if not self.run_spec.hardware.on_gpu:
            return _CPU_SCRATCH_SHARE * self.saved(layer)
        gathered = 2 * self.parallel.tp * self.hidden_states  # A projection's input and its gradient.
        experts = self._model.experts_at(layer)
        if not experts:
            weight_gradient = 2 * self._model.mlp_width * self._model.hidden_size * self._size / self.parallel.tp
            return max(2 * self._values(self._model.mlp_width), weight_gradient + gathered)
        # On its way to the experts and back, each routed copy is permuted, sent, computed and unsorted.
        travelling = 4 * self._routed_hidden(experts)
        if self.parallel.etp > 1:  # It is also gathered, and its parts are summed in fp32.
            travelling += 5 * experts.top_k * self.hidden_states
        # The router's gates are fp32, and so are three tensors in the backward pass of the product with them.
        gating = 3 * _FP32 / self._size * self._values(experts.top_k * experts.width)
        return max(travelling, gating, self._expert_weights(experts) + gathered)

    def head(self) -> float:
        """A chunk's logits and their gradient, the head's own gradient, and the hidden states with theirs."""
        tokens = self.pack_tokens / self.parallel.cp
        size = self._size
        chunk = min(tokens, self.run_spec.config.trainer.head_chunk_tokens) * self._vocabulary
        hidden = tokens * self._model.hidden_size
        rounded = size if size < _FP32 else 0
        gradient = self._vocabulary * self._model.hidden_size * (_FP32 + rounded)
        if not self.run_spec.hardware.on_gpu:
            return 2 * _FP32 * chunk + gradient + hidden * (3 * size + _FP32)
        in_chunks = (2 * _FP32 + rounded) * chunk + gradient + 3 * size * hidden
        return max(in_chunks, self.embedding_gradient + 3 * _FP32 * hidden)

    @property
    def embedding_gradient(self) -> float:
        """As autograd makes it, before it is added to the fp32 buffer."""
        return self._vocabulary * self._model.hidden_size * self._size

    @property
    def _model(self) -> Architecture:
        return self.run_spec.model.architecture

    @property
    def _size(self) -> int:
        return self.run_spec.dtype.itemsize

    @property
    def _rows(self) -> float:
        """Tensor ranks split either the tokens or the width of each, which comes to the same."""
        return self.pack_tokens / (self.parallel.cp * self.parallel.tp)

    @property
    def _vocabulary(self) -> int:
        return math.ceil(self._model.vocab_size / self.parallel.tp)

    def _values(self, width: float) -> float:
        return self._rows * width * self._size

    def _mlp(self, width: int) -> float:
        """The gate and up projections and their product. Unfused, SwiGLU saves two more steps."""
        is_fused = not self.run_spec.use_te or self.run_spec.config.model.megatron.bias_activation_fusion
        return (3 if is_fused else 5) * self._values(width)

    def _routed_hidden(self, experts: Experts) -> float:
        return experts.top_k * self.parallel.etp * self.hidden_states

    def _expert_weights(self, experts: Experts) -> float:
        values = 3 * experts.count * experts.width * self._model.hidden_size
        return self._size * values / (self.parallel.ep * self.parallel.etp)

    def _stacked(self, experts: Experts) -> float:
        """torch's grouped product takes a copy of the rank's experts."""
        uses_it = self.run_spec.hardware.on_gpu and not self.run_spec.use_te and self._size < _FP32
        return self._expert_weights(experts) if uses_it else 0

    def _attention(self) -> float:
        model = self._model
        run_spec = self.run_spec
        queries = model.heads * model.head_dim
        keys = model.kv_heads * model.head_dim
        # The inputs of the query and key norms are views of the whole projection.
        projection = self._values(queries + 2 * keys) if model.qk_norm else 0
        if run_spec.use_te and not run_spec.packing.share_prompts:
            return projection + self._values(2 * queries + 2 * keys)
        # Our kernels keep a gathered copy of the keys and values.
        key_rows = self.parallel.cp * self.key_rows
        if run_spec.hardware.on_gpu:
            return projection + self._values(2 * queries + 2 * queries * key_rows)
        return projection + self._rows * _FP32 * (2 * queries + 2 * keys * key_rows) + self._values(queries)
