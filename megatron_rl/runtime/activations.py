"""A pack's memory: what its forward pass saves for the backward pass, and the scratch tensors on top of that.

The counts follow the tensors that each kernel makes. On GPUs they are tested against the rehearsal.
"""

import math
from statistics import mean
from typing import NamedTuple

from megatron_rl.batching.shards import CPU_BLOCK_QUERIES
from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.communication import dispatches_directly
from megatron_rl.runtime.head_chunks import has_fused_head, head_chunk_tokens
from megatron_rl.runtime.run_spec import RunSpec
from moe.architecture import Experts, LayerSpec, Mlp
from moe.attention import Attention
from moe.grouped_query import GroupedQuery
from moe.weights import Part

_FP32 = 4
_CPU_SCRATCH_FRACTION = 0.25  # The gradients in one layer, next to what it has saved.
_FORWARD_SCRATCH_FRACTION = 2 / 3  # What a forward pass alone needs of the scratch memory around attention.
_GPU_BLOCK_QUERIES = 2048  # In fp32, our attention takes short samples together, in blocks of up to this many tokens.
GPU_MASKED_QUERIES = 1024
"""Where our attention needs a mask on a GPU, it cuts long samples into blocks of this many tokens."""
_FUSED_SOFTMAX_KEYS = 16384  # Transformer Engine's bf16 softmax takes fewer keys than this, in multiples of 8.


class PackShape(NamedTuple):
    tokens: int
    longest_sample: int
    key_rows: float
    """See `key_rows_per_token`."""


def key_rows_per_token(run_spec: RunSpec, prompt: int, response: int, group: int) -> float:
    """How many rows of keys attention gathers for each token of a pack.

    A shared prompt's keys are gathered again for each response, or on a CPU for each block of short ones.
    """
    if not run_spec.packing.share_prompts or group == 1:
        return 1.0
    copies = group / (1 if run_spec.hardware.on_gpu else max(1, CPU_BLOCK_QUERIES // response))
    return 1 + copies * prompt / (prompt + group * response)


class Activations:
    """Bytes on one rank, for one full pack. Experts are taken to be evenly loaded."""

    def __init__(self, run_spec: RunSpec, parallel: ParallelConfig, pack: PackShape, experts_train: bool) -> None:
        model = run_spec.model.architecture
        self._run_spec = run_spec
        self._on_gpu = run_spec.hardware.on_gpu
        self._parallel = parallel
        self._itemsize = run_spec.dtype.itemsize
        self._sorts_rows = not dispatches_directly(run_spec, parallel)
        self._hidden = model.hidden_size
        self._vocabulary = math.ceil(model.vocab_size / parallel.tp)
        self._pack = pack
        self._experts_train = experts_train
        self._head_trains = Part("embedding" if model.tied_head else "head") not in run_spec.frozen
        # A context rank has two of a sample's 2 x cp chunks, which between them read 2 x cp + 1 chunks of keys.
        # Both read the prompt, and attention runs in parts rather than copy more than twice the pack's keys.
        self._key_rows = pack.key_rows
        is_te = run_spec.training_kernel == "transformer_engine"
        if parallel.cp > 1 and (pack.key_rows > 1 or not is_te):
            self._key_rows = min(parallel.cp * (2 * pack.key_rows - 1) + 0.5, 2 * parallel.cp)
        elif is_te:
            self._key_rows = min(pack.key_rows, 2)
        self._tokens = pack.tokens / parallel.cp
        # Tensor ranks split either the tokens or the width of each, which comes to the same.
        self._rows = self._tokens / parallel.tp
        self.hidden_states = self._bytes(self._hidden)
        """One copy of the hidden states, as they pass between layers."""
        embedding_trains = Part("embedding") not in run_spec.frozen
        self.embedding_gradient = self._vocabulary * self._hidden * self._itemsize if embedding_trains else 0
        """The embedding's gradient as autograd makes it, before it is added to the fp32 buffer."""

    def saved(self, layer: LayerSpec, factors: int) -> float:
        """What the layer's forward pass saves for its backward pass. It has this many values of LoRA's factors."""
        attention = layer.attention
        scores, _ = self._scores(attention)
        kernel = self._run_spec.kernel_of(attention)
        if scores and kernel == "transformer_engine":  # Unfused, it repeats the keys and values as ours does.
            kernel = "gpu"
        saved = (6 if layer.norms_outputs else 4) * self.hidden_states  # Each norm's input, and two norms' outputs.
        saved += self._rows * attention.saved_bytes(kernel, self._itemsize, self._key_rows_of(attention))
        return saved + scores + self._saved_by_mlp(layer.mlp) + factors * self._itemsize

    def without_gradients(self, layer: LayerSpec) -> float:
        """The most that the layer holds on a GPU in a pass that saves nothing, such as a teacher's."""
        mlp = layer.mlp
        in_attention = self.saved(layer, factors=0) - self._saved_by_mlp(mlp)
        in_attention += self._scratch_of_attention(layer.attention, share_around_scores=_FORWARD_SCRATCH_FRACTION)
        in_mlp = self._saved_by_mlp(mlp) if isinstance(mlp, Mlp) else self._experts_without_gradients(mlp)
        fuses_norm = isinstance(mlp, Mlp) and self._run_spec.use_te  # The norm's output is gone after the product.
        return max(in_attention, (3 if fuses_norm else 4) * self.hidden_states + in_mlp)

    def _experts_without_gradients(self, mlp: Experts) -> float:
        # The routed copies as they were permuted and sorted, and between the two as other ranks have sent them.
        is_sent = self._parallel.ep * self._parallel.etp > 1
        routed = (1 + is_sent + self._sorts_rows) * self._routed_hidden(mlp)
        step = self._bytes(mlp.top_k * mlp.width)
        # The gate and up projections and their product, beside the output or, unfused, beside that product in fp32.
        # Clamping them adds three copies.
        steps = 8 if mlp.activation.limit else 5
        in_experts = 3 * step + self._routed_hidden(mlp) if self._fuses_gates(mlp) else steps * step
        inputs = 0 if self._sorts_rows else self._routed_hidden(mlp)
        peaks = [routed + in_experts, self._dispatched(mlp) + inputs + 2 * self.hidden_states]
        if not self._run_spec.use_te:
            weights = self._expert_weights(mlp)  # Each grouped product takes a copy of its own.
            peaks += [routed + 2 * step + weights, routed + in_experts + weights / 3]
        shared_output = self.hidden_states if mlp.shared_width else 0
        return max(max(peaks) + shared_output, (3 if mlp.activation.is_swiglu else 5) * self._bytes(mlp.shared_width))

    def _score_copies(self, attention: Attention) -> float:
        """If a GPU writes this attention's scores out, how many tensors of a block's scores exist at once."""
        if not (isinstance(attention, GroupedQuery) and attention.writes_scores(self._itemsize)):
            return 0
        return 4.5 if attention.soft_cap else 3.25  # The fractions are masks, and copies in bf16.

    def _keys_of_masked_blocks(self, attention: Attention) -> list[int]:
        """How many keys each block of the longest sample reads, if a GPU takes this attention in masked blocks."""
        lacks_flash = self._score_copies(attention) or (attention.window and self._itemsize == _FP32)
        if not (self._on_gpu and lacks_flash):
            return []
        longest = self._pack.longest_sample
        reach = min(longest, GPU_MASKED_QUERIES + (attention.window or longest))
        return [min(start + GPU_MASKED_QUERIES, reach) for start in range(0, longest, GPU_MASKED_QUERIES)]

    def _key_rows_of(self, attention: Attention) -> float:
        """`key_rows_per_token`, where each masked block gathers its keys anew."""
        keys = self._keys_of_masked_blocks(attention)
        return max(self._key_rows, sum(keys) / self._pack.longest_sample)

    def _scores(self, attention: Attention) -> tuple[float, float]:
        """What attention saves of its scores, and what its backward pass adds to that. Fused kernels hold none."""
        run_spec = self._run_spec
        is_fp32 = self._itemsize == _FP32
        longest = self._pack.longest_sample
        queries = self._rows * attention.heads
        if not attention.pair_flops():
            return 0, 0
        if keys := self._keys_of_masked_blocks(attention):
            seen = max(mean(keys), min(self._pack.tokens, GPU_MASKED_QUERIES))  # Short samples share a block.
            in_block = _FP32 * queries * min(1, GPU_MASKED_QUERIES / self._tokens) * max(*keys, seen)
            if copies := self._score_copies(attention):  # Only masks are saved, and each block is computed again.
                return self._tokens * seen, copies * in_block
            return _FP32 * (queries + self._tokens) * seen, 2 * in_block
        if run_spec.training_kernel == "gpu" and is_fp32:  # The backward pass takes one block at a time.
            block = min(self._pack.tokens, max(longest, _GPU_BLOCK_QUERIES))
            saved = _FP32 * queries * block
            return saved + _FP32 * self._tokens * block, 2 * saved * min(1, block / self._tokens)
        is_unfused = is_fp32 or run_spec.config.model.megatron.attention_backend == "unfused"
        if not (run_spec.training_kernel == "transformer_engine" and is_unfused):
            return 0, 0
        scores = queries * longest
        mask = self._tokens * longest
        # It saves the probabilities twice: as the softmax gave them, and with padding masked.
        if is_fp32 or longest >= _FUSED_SOFTMAX_KEYS or longest % 8:
            return (_FP32 + self._itemsize) * scores + mask, (_FP32 + self._itemsize) * scores
        return 2 * self._itemsize * scores + mask, self._itemsize * scores

    def _fuses_gates(self, mlp: Experts) -> bool:
        """Whether one kernel computes SwiGLU and multiplies it by the router's gates."""
        if self._run_spec.use_te and (mlp.biased or self._run_spec.config.model.megatron.bias_activation_fusion):
            return False
        return self._on_gpu and mlp.activation.is_swiglu and self._run_spec.groups_experts

    def _share_at_once(self, mlp: Experts) -> float:
        """The share of the routed rows that the experts work on at one time."""
        return 1 if self._run_spec.groups_experts else self._parallel.ep / mlp.count

    def _saved_by_mlp(self, mlp: Mlp | Experts) -> float:
        run_spec = self._run_spec
        # An MLP saves its gate and up projections and their product. Any activation but SwiGLU saves two more steps.
        mlp_steps = 3 if mlp.activation.is_swiglu else 5
        if isinstance(mlp, Mlp):
            return mlp_steps * self._bytes(mlp.width)
        saved = mlp_steps * self._bytes(mlp.shared_width)
        # A routed copy saves its input and those steps. Unfused, the product is there before and after the gate.
        routed_steps = mlp_steps + (0 if self._fuses_gates(mlp) else 1) + (2 if mlp.activation.limit else 0)
        saved += self._routed_hidden(mlp) + routed_steps * self._bytes(mlp.top_k * mlp.width)
        if mlp.biased and not run_spec.use_te:  # Each row's output bias, which the router's gate scales too.
            saved += self._routed_hidden(mlp)
        if mlp.shared_gate:  # The shared expert's output, before its gate.
            saved += self.hidden_states
        if run_spec.use_te and not self._experts_train:  # A frozen matrix does not need its input.
            saved -= self._routed_hidden(mlp) + self._bytes(mlp.top_k * mlp.width)
        saved += 4 * self._rows * mlp.count * _FP32  # The router's.
        if self._on_gpu and not run_spec.use_te and self._itemsize < _FP32:
            saved += self._expert_weights(mlp)  # torch's grouped product takes a copy of the rank's experts.
        return saved

    def scratch(self, layer: LayerSpec, factors: int) -> float:
        """The most that the layer's forward or backward pass holds beyond what it has saved."""
        if not self._on_gpu:
            return _CPU_SCRATCH_FRACTION * self.saved(layer, factors)
        # By attention's backward pass, the MLP has freed what it saved.
        in_attention = self._scratch_of_attention(layer.attention) - self._saved_by_mlp(layer.mlp)
        # Megatron's plain layers keep one buffer for the tokens that tensor ranks gather.
        has_buffer = self._parallel.tp > 1 and not self._run_spec.use_te
        buffer = self._parallel.tp * self.hidden_states if has_buffer else 0
        return max(self._scratch_of_mlp(layer.mlp), in_attention) + buffer

    def _scratch_of_attention(self, attention: Attention, share_around_scores: float = 1) -> float:
        _, in_scores = self._scores(attention)
        kernel = self._run_spec.kernel_of(attention)
        around_scores = self._rows * attention.scratch_bytes(kernel, self._itemsize, self._key_rows_of(attention))
        return max(in_scores, share_around_scores * around_scores)

    def _scratch_of_mlp(self, mlp: Mlp | Experts) -> float:
        gathered = 2 * self._parallel.tp * self.hidden_states  # A projection's input and its gradient.
        if isinstance(mlp, Mlp):
            weight_gradient = 2 * mlp.width * self._hidden * self._itemsize / self._parallel.tp
            if self._run_spec.config.model.megatron.fp8:  # Transformer Engine then holds a second tensor of that size.
                weight_gradient *= 2
            return max(2 * self._bytes(mlp.width), weight_gradient + gathered)
        # The router's gates are fp32, and unfused so are three tensors in the backward pass of the product with them.
        for_each_value = 2 * self._itemsize if self._fuses_gates(mlp) else 3 * _FP32
        gating = for_each_value * self._rows * mlp.top_k * mlp.width * self._share_at_once(mlp)
        # Transformer Engine makes no gradient for an adapter's base. torch's grouped product still copies the weights.
        in_weights = 0 if self._run_spec.adapter and self._run_spec.use_te else self._expert_weights(mlp)
        return max(self._dispatched(mlp), gating, in_weights + gathered)

    def _dispatched(self, mlp: Experts) -> float:
        """On its way to the experts and back, each routed copy is permuted, sent, computed and unsorted."""
        dispatched = 4 * self._routed_hidden(mlp) if self._sorts_rows else self._dispatched_directly(mlp)
        if self._parallel.etp > 1:  # It is also gathered, and its parts are summed in fp32.
            dispatched += 5 * mlp.top_k * self.hidden_states
        if mlp.biased:  # The output bias is scaled and added in fp32. FP8's padding and torch's layers add a copy.
            is_leanest = self._run_spec.use_te and not self._run_spec.config.model.megatron.fp8
            dispatched += (2 if is_leanest else 3) * self._routed_hidden(mlp) * self._share_at_once(mlp)
        return dispatched

    def _dispatched_directly(self, mlp: Experts) -> float:
        """`_dispatched` without the sorts. On one rank, nothing is sent either."""
        run_spec = self._run_spec
        # FP8's padding, torch's plain permutations and an adapter's output each add a copy.
        is_adapted = run_spec.adapter and self._experts_train
        has_extra = bool(run_spec.config.model.megatron.fp8 or not run_spec.use_te or is_adapted)
        # Frozen experts hold an input that they do not save, and experts that run apart have their outputs joined.
        unsaved = run_spec.use_te and not self._experts_train
        if self._parallel.ep > 1:
            return (3 + (has_extra or unsaved)) * self._routed_hidden(mlp)
        if extras := (has_extra or not run_spec.groups_experts) + unsaved:
            lora = run_spec.config.model.lora
            narrow = 2 * self._bytes(mlp.top_k * lora.rank) if lora else 0  # Between each product's two factors.
            return (1 + extras) * self._routed_hidden(mlp) + narrow
        return self._routed_hidden(mlp) + self._bytes(mlp.top_k * mlp.width)  # The second product's two gradients.

    def head(self) -> float:
        """A chunk's logits and their gradient, the head's own gradient, and the hidden states with theirs."""
        size = self._itemsize
        chunk = min(self._tokens, head_chunk_tokens(self._run_spec)) * self._vocabulary
        hidden = self._tokens * self._hidden
        rounded = size if size < _FP32 else 0
        gradient = self._vocabulary * self._hidden * (_FP32 + rounded) if self._head_trains else 0
        copies = 3 if self._run_spec.model.architecture.logit_soft_cap else 2  # The third is the cap's slope.
        teacher_states = 0.0
        if teachers := self._run_spec.teachers.values():
            # The teacher's logits, and the policy's again, for the KL's gradient. The second is gone before the
            # entropy's term is made, which a GPU's figure takes into account.
            copies += 1 if self._on_gpu else 2
            teacher_states = size * self._tokens * max(each.architecture.hidden_size for each in teachers)
        if not self._on_gpu:
            return copies * _FP32 * chunk + gradient + hidden * (3 * size + _FP32) + teacher_states
        in_chunks = (copies * _FP32 + rounded) * chunk + gradient + 3 * size * hidden + teacher_states
        if has_fused_head(self._run_spec):  # The head's gradient is rounded only when the last chunk is gone.
            logits = (_FP32 + rounded if self._run_spec.precision.fp32_head else size) * chunk
            in_fp32 = gradient * _FP32 / (_FP32 + rounded)
            in_chunks = max(logits + in_fp32, gradient) + 3 * size * hidden
        # The teacher's states come back from the host, and their targets' rows are picked in fp32.
        picking = 3 * _FP32 * hidden + (1 + 2 * _FP32 / size) * teacher_states if teachers else 0
        return max(in_chunks, picking, self.embedding_gradient + 3 * _FP32 * hidden)

    def _bytes(self, width: int) -> float:
        """The size of a tensor with this many values for each token."""
        return self._rows * width * self._itemsize

    def _routed_hidden(self, experts: Experts) -> float:
        return experts.top_k * self._parallel.etp * self.hidden_states

    def _expert_weights(self, experts: Experts) -> float:
        values = 3 * experts.count * experts.width * self._hidden
        return self._itemsize * values / (self._parallel.ep * self._parallel.etp)
