"""What a forward pass keeps for the backward pass, counted from the tensors that each step saves."""

import math

from megatron_rl.blueprint import Blueprint
from megatron_rl.config.schema import ParallelConfig

_FP32 = 4


def layer_bytes(blueprint: Blueprint, parallel: ParallelConfig, layer: int) -> float:
    """For each token of a pack, on one of the tensor ranks. Experts are taken to be evenly loaded."""
    model, size = blueprint.model.architecture, blueprint.dtype.itemsize
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    kept = size * 4 * model.hidden_size  # Each norm's input and output.
    kept += size * (queries + 2 * keys) * model.qk_norm  # The projection, which those norms' inputs are views of.
    kept += _attention_bytes(blueprint, parallel, queries, keys)
    if not (experts := model.experts_at(layer)):
        return (kept + size * 3 * model.mlp_width) / parallel.tp
    # A routed copy: its input, the gate and up projections, and their product before and after the router's gate.
    routed = experts.top_k * size * (model.hidden_size * parallel.etp + 4 * experts.width)
    return (kept + routed + size * 3 * experts.shared_width + _FP32 * 4 * experts.count) / parallel.tp


def _attention_bytes(blueprint: Blueprint, parallel: ParallelConfig, queries: int, keys: int) -> float:
    size = blueprint.dtype.itemsize
    if blueprint.use_te and not blueprint.packing.share_prompts:
        return size * (2 * queries + 2 * keys)
    # Our kernels keep a gathered copy of the keys and values. With context parallelism, those of all earlier tokens.
    if blueprint.hardware.on_gpu:
        return size * (2 * queries + 2 * queries * parallel.cp)
    return _FP32 * (2 * queries + 2 * keys * parallel.cp) + size * queries


def head_bytes(blueprint: Blueprint, parallel: ParallelConfig, tokens: float) -> float:
    """A chunk's logits twice, the head's gradient, and the hidden states with theirs."""
    model, size = blueprint.model.architecture, blueprint.dtype.itemsize
    rows, chunk = math.ceil(model.vocab_size / parallel.tp), min(tokens, blueprint.config.trainer.head_chunk_tokens)
    gradient = rows * model.hidden_size * (_FP32 + size * (size < _FP32))
    return 2 * _FP32 * chunk * rows + gradient + tokens * model.hidden_size * (3 * size + _FP32)
