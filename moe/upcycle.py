"""Turns a dense model into a Ling-lite MoE that computes the same function.

A SwiGLU MLP is a sum over its hidden units, so it can be cut in two. The first slice becomes the shared expert, and
every routed expert starts as a copy of the second. The gates sum to 1, so any choice of experts gives the same sum.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.errors import InputError, ModelError
from moe.families import read_config
from moe.families.ling_lite import LingLite
from moe.folder import ModelFolder
from moe.grouped_query import GroupedQuery
from moe.reader import WeightReader
from moe.weights import Part, Shape, StoredTensor
from moe.writer import require_vacant, write_model

_ROUTER_STD = 0.02


def plan_upcycling(
    dense: ModelFolder, target: Path, *, experts: int, top_k: int, expert_width: int | None = None
) -> ModelFolder:
    """The MoE that `write_upcycled` will put in `target`. By default an expert is a quarter of the dense MLP."""
    config = _moe_config(dense, experts, top_k, expert_width)
    return ModelFolder(str(target), target, config, *read_config(config, dense.source))


def write_upcycled(dense: ModelFolder, moe: ModelFolder, seed: int) -> None:
    """Write the model that `plan_upcycling` described. `seed` draws the routers' weights."""
    require_vacant(moe.path)
    assert moe.architecture.experts is not None
    shared_width = moe.architecture.experts.shared_width
    reader = WeightReader(dense)
    is_quantized = dense.is_quantized
    generator = torch.Generator().manual_seed(seed)

    def make(part: Part, shape: Shape) -> Tensor:
        kind, _, matrix = part.role.partition("_")
        if kind in ("shared", "expert"):
            units = slice(0, shared_width) if kind == "shared" else slice(shared_width, None)
            source = Part(f"dense_{matrix}", part.layer)
            return reader.read(source, columns=units) if matrix == "down" else reader.read(source, rows=units)
        if part.role == "router":
            return (torch.randn(shape, generator=generator) * _ROUTER_STD).to(reader.dtype)
        return reader.read(Part("embedding") if part.role == "head" and dense.architecture.tied_head else part)

    def whole(stored: StoredTensor) -> Tensor:
        values = stored.join([make(part, shape) for part, shape in stored.parts.items()])
        return values.to(reader.dtype) if is_quantized else values

    weights = ([(name, whole(stored))] for name, stored in moe.table.items())
    write_model(moe.path, weights, moe.config, reader.dtype, companions=dense.path)


def _moe_config(dense: ModelFolder, experts: int, top_k: int, expert_width: int | None) -> dict[str, Any]:
    model = dense.architecture
    if model.experts:
        raise ModelError(
            f"{dense.source} already has experts, so it cannot be upcycled. In a config, set model.upcycle=null"
        )
    layer, *others = set(model.layer_specs)
    attention = layer.attention
    if others or not isinstance(attention, GroupedQuery):
        raise ModelError(
            f"{dense.source} cannot be upcycled: Ling-lite's layers are alike, with grouped-query attention"
        )
    if attention.qk_norm:
        raise ModelError(f"{dense.source} normalises queries and keys, which the Ling-lite architecture cannot express")
    if attention.window:
        raise ModelError(f"{dense.source} has a sliding window, which the Ling-lite architecture cannot express")
    if layer.norm.zero_centered or layer.norms_outputs:
        raise ModelError(f"{dense.source} has norms that the Ling-lite architecture cannot express")
    if not 2 <= top_k <= experts:
        raise InputError(
            f"top_k is {top_k}, but must be from 2 to the number of experts ({experts}) for gates to sum to 1"
        )
    mlp_width = layer.mlp.width
    width = expert_width or mlp_width // 4
    if width < 1 or mlp_width % width:
        divisors = [size for size in range(1, mlp_width + 1) if mlp_width % size == 0]
        raise InputError(f"expert width {width} does not divide the MLP's {mlp_width}. Try one of {divisors[-5:]}")
    scaling = attention.rope.model_dump(exclude={"dims", "rope_theta"}, exclude_unset=True)
    return {
        "architectures": [LingLite.class_name],
        "model_type": "bailing_moe",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": mlp_width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": layer.norm.eps,
        "max_position_embeddings": model.max_positions,
        "rope_theta": attention.rope.rope_theta,
        "rope_scaling": None if attention.rope.rope_type == "default" else scaling,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "num_shared_experts": mlp_width // width - 1,
        "first_k_dense_replace": 0,
        "norm_topk_prob": True,
        "use_qkv_bias": attention.qkv_bias,
        # Ling-lite's config class turns some of these on when they are left out.
        **dict.fromkeys(("use_bias", "norm_head", "tie_word_embeddings"), False),
        **dict.fromkeys(("attention_dropout", "embedding_dropout", "output_dropout"), 0.0),
        **{key: dense.config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in dense.config},
    }
