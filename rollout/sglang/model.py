"""What an SGLang server must be told about a model, so that it computes what the trainer does."""

from typing import Any

from moe.errors import ModelError
from moe.folder import ModelFolder
from moe.precision import Precision


def require_servable(model: ModelFolder) -> None:
    """Refuse config fields that SGLang ignores."""
    shape = model.architecture
    kind = model.config.get("model_type")
    flaw = None
    if kind == "qwen3_moe" and (not shape.experts or len(shape.experts.layers) < shape.layers):
        flaw = "dense layers, which SGLang's Qwen3-MoE would fill with unloaded experts"
    if kind == "granitemoe" and shape.heads * shape.head_dim != shape.hidden_size:
        flaw = "a head_dim of its own, which SGLang's GraniteMoE ignores"
    if flaw:
        raise ModelError(f"{model.source} has {flaw}. Use rollout.engine=embedded")


def model_settings(model: ModelFolder, precision: Precision) -> dict[str, Any]:
    """A hub model's weights must have been fetched by the time that a server starts with these."""
    require_servable(model)
    settings: dict[str, Any] = {"model_path": str(model.path)}
    if precision.fp32_head:
        settings["enable_fp32_lm_head"] = True
    if model.config.get("model_type") == "bailing_moe":
        # Only SGLang's Ling lets the router's type be set.
        router = {"router_dtype": "fp32" if precision.fp32_router else None}
        settings["json_model_override_args"] = _ling_fields(model) | router
    return settings


def _ling_fields(model: ModelFolder) -> dict[str, Any]:
    """Every field that SGLang reads, since a checkpoint may leave any of them to its config class's defaults."""
    shape = model.architecture
    rope = shape.rope.model_dump(exclude={"dims"}, exclude_unset=True) | {"rope_type": shape.rope.rope_type}
    fields = {
        "intermediate_size": shape.mlp_width,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": rope,
        "partial_rotary_factor": shape.rope.dims / shape.head_dim,
        "use_bias": False,
        "use_qkv_bias": shape.qkv_bias,
        "use_qk_norm": shape.qk_norm,
        "norm_head": shape.norm_head,
        "tie_word_embeddings": shape.tied_head,
        "embedding_dropout": 0.0,
        "first_k_dense_replace": shape.layers,
    }
    if (experts := shape.experts) is None:
        return fields
    return fields | {
        "first_k_dense_replace": min(experts.layers),
        "num_shared_experts": int(experts.shared_width > 0),
        "moe_shared_expert_intermediate_size": experts.shared_width,
        "norm_topk_prob": experts.normalize,
        "routed_scaling_factor": experts.gate_scale,
        "score_function": experts.score,
        "moe_router_enable_expert_bias": experts.selection_bias,
        "n_group": experts.groups if experts.score == "sigmoid" else 0,
        "topk_group": experts.top_groups if experts.score == "sigmoid" else 0,
    }
