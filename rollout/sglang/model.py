"""What an SGLang server must be told about a model, so that it computes what the trainer does."""

from typing import Any

from moe.errors import ModelError
from moe.folder import ModelFolder
from moe.precision import Precision
from moe.rope import Rope

# SGLang's Llama reads these from the top level of config.json. transformers computes with these values regardless.
_LLAMA_FIELDS = {"rope_is_neox_style": True, "bias": False, "partial_rotary_factor": 1.0}


def require_servable(model: ModelFolder) -> None:
    """Refuse config fields that SGLang ignores."""
    architecture = model.architecture
    experts = architecture.experts
    attention: Any = architecture.layer_specs[0].attention  # In the families below, every layer has the same.
    model_type = model.config.get("model_type")
    flaw = None
    if model_type == "qwen3_moe" and (not experts or len(experts.layers) < architecture.layers):
        flaw = "dense layers, which SGLang's Qwen3-MoE would fill with unloaded experts"
    if model_type == "qwen3_moe" and architecture.tied_head:
        flaw = "tie_word_embeddings, which SGLang's Qwen3-MoE ignores"
    if model_type == "granitemoe" and attention.rope.rope_type != "default":
        flaw = f"{attention.rope.rope_type} RoPE scaling, which SGLang's GraniteMoE ignores"
    if model_type == "granitemoe" and attention.heads * attention.head_dim != architecture.hidden_size:
        flaw = "a head_dim of its own, which SGLang's GraniteMoE ignores"
    if flaw:
        raise ModelError(f"{model.source} has {flaw}. Use rollout.engine=embedded")


def model_settings(model: ModelFolder, precision: Precision) -> dict[str, Any]:
    """The server arguments that describe the model. A hub model's weights must be fetched before a server starts."""
    require_servable(model)
    settings: dict[str, Any] = {"model_path": str(model.path)}
    if precision.fp32_head:
        settings["enable_fp32_lm_head"] = True
    if model.config.get("model_type") == "bailing_moe":
        # Only SGLang's Ling lets the router's type be set.
        router = {"router_dtype": "fp32" if precision.fp32_router else None}
        settings["json_model_override_args"] = _ling_fields(model) | router
    elif corrections := _misread_fields(model):
        settings["json_model_override_args"] = corrections
    return settings


def _misread_fields(model: ModelFolder) -> dict[str, Any]:
    """The trainer's values of the fields that SGLang would read in another way than transformers does."""
    config = model.config
    attention: Any = model.architecture.layer_specs[0].attention
    rope = attention.rope
    fields: dict[str, Any] = {key: value for key, value in _LLAMA_FIELDS.items() if config.get(key, value) != value}
    if rope.rope_type != "default" and (config.get("original_max_position_embeddings") or rope.attention_factor):
        fields["rope_parameters"] = _rope_parameters(rope)
    return fields


def _rope_parameters(rope: Rope) -> dict[str, Any]:
    parameters = rope.model_dump(exclude={"dims"}, exclude_unset=True) | {"rope_type": rope.rope_type}
    if rope.attention_factor:  # SGLang ignores it, and multiplies YaRN's usual factor by attn_factor.
        parameters["attn_factor"] = rope.amplitude() / rope.model_copy(update={"attention_factor": None}).amplitude()
    return parameters


def _ling_fields(model: ModelFolder) -> dict[str, Any]:
    """Every field that SGLang reads, since a checkpoint may leave any of them to its config class's defaults."""
    architecture = model.architecture
    attention: Any = architecture.layer_specs[0].attention
    experts = architecture.experts
    fields = {
        "intermediate_size": model.config.get("intermediate_size") or 4 * architecture.hidden_size,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": architecture.final_norm.eps,
        "rope_parameters": _rope_parameters(attention.rope),
        "partial_rotary_factor": attention.rope.dims / attention.head_dim,
        "use_bias": False,
        "use_qkv_bias": attention.qkv_bias,
        "use_qk_norm": bool(attention.qk_norm),
        "norm_head": architecture.norm_head,
        "tie_word_embeddings": architecture.tied_head,
        "embedding_dropout": 0.0,
        "first_k_dense_replace": architecture.layers,
    }
    if not experts:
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
