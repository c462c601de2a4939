"""What a forward pass keeps for the backward pass, counted from the tensors that each step saves."""

import math

from megatron_rl.batching.shards import CPU_BLOCK_QUERIES
from megatron_rl.blueprint import Blueprint
from megatron_rl.config.model import ParallelConfig

_FP32 = 4


def layer_bytes(blueprint: Blueprint, parallel: ParallelConfig, layer: int, key_rows: float) -> float:
    """For each token of a pack, on one of the tensor ranks. Experts are taken to be evenly loaded."""
    model, size = blueprint.model.architecture, blueprint.dtype.itemsize
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    kept: float = size * 4 * model.hidden_size  # Each norm's input and output.
    kept += size * (queries + 2 * keys) * model.qk_norm  # The projection, which those norms' inputs are views of.
    kept += _attention_bytes(blueprint, parallel.cp * key_rows, queries, keys)
    if not (experts := model.experts_at(layer)):
        return (kept + size * 3 * model.mlp_width) / parallel.tp
    # A routed copy: its input, the gate and up projections, and their product before and after the router's gate.
    routed = experts.top_k * size * (model.hidden_size * parallel.etp + 4 * experts.width)
    return (kept + routed + size * 3 * experts.shared_width + _FP32 * 4 * experts.count) / parallel.tp


def key_rows_a_token(blueprint: Blueprint, prompt: int, response: int, group: int) -> float:
    """A shared prompt's keys are gathered again for each response, or on a CPU for each block of short ones."""
    if not blueprint.packing.share_prompts or group == 1:
        return 1.0
    copies = group / (1 if blueprint.hardware.on_gpu else max(1, CPU_BLOCK_QUERIES // response))
    return 1 + copies * prompt / (prompt + group * response)


def stacked_expert_bytes(blueprint: Blueprint, parallel: ParallelConfig, layer: int) -> float:
    """torch's grouped product takes a copy of the rank's experts."""
    experts = blueprint.model.architecture.experts_at(layer)
    if not experts or blueprint.use_te or not blueprint.hardware.on_gpu or blueprint.dtype.itemsize == _FP32:
        return 0
    values = 3 * experts.count * experts.width * blueprint.model.architecture.hidden_size
    return blueprint.dtype.itemsize * values / (parallel.ep * parallel.etp)


def _attention_bytes(blueprint: Blueprint, key_rows: float, queries: int, keys: int) -> float:
    size = blueprint.dtype.itemsize
    if blueprint.use_te and not blueprint.packing.share_prompts:
        return size * (2 * queries + 2 * keys)
    # Our kernels keep a gathered copy of the keys and values.
    if blueprint.hardware.on_gpu:
        return size * (2 * queries + 2 * queries * key_rows)
    return _FP32 * (2 * queries + 2 * keys * key_rows) + size * queries


def head_bytes(blueprint: Blueprint, parallel: ParallelConfig, tokens: float) -> float:
    """A chunk's logits twice, the head's gradient, and the hidden states with theirs."""
    model, size = blueprint.model.architecture, blueprint.dtype.itemsize
    rows, chunk = math.ceil(model.vocab_size / parallel.tp), min(tokens, blueprint.config.trainer.head_chunk_tokens)
    gradient = rows * model.hidden_size * (_FP32 + size * (size < _FP32))
    return 2 * _FP32 * chunk * rows + gradient + tokens * model.hidden_size * (3 * size + _FP32)
