"""The fields of a model's config that an SGLang server is given in place of those in config.json.

SGLang reads some fields under other names than transformers does, and expects others that only the checkpoints' own
config classes have. Each value here is the trainer's.
"""

from typing import Any

from moe.architecture import Architecture
from moe.folder import ModelFolder
from moe.gated_delta import GatedDeltaNet
from moe.grouped_query import GroupedQuery
from moe.latent import Latent
from moe.precision import Precision
from moe.rope import Rope
from rollout.sglang.corrections import LATENT_EPS_FIELD, WINDOWS_FIELD

type Fields = dict[str, Any]

# SGLang's Llama reads these from the top level of config.json. transformers computes with these values regardless.
_LLAMA_FIELDS = {"rope_is_neox_style": True, "bias": False, "partial_rotary_factor": 1.0}


def family_name(model: ModelFolder) -> str:
    """The model's class without its task, such as `Qwen3Moe`. SGLang chooses its own code by that class."""
    return model.config["architectures"][0].removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration")


def softmax_attention(architecture: Architecture) -> list[GroupedQuery | Latent]:
    """The attention of each layer that is not a gated delta net."""
    return [spec.attention for spec in architecture.layer_specs if isinstance(spec.attention, GroupedQuery | Latent)]


def config_overrides(model: ModelFolder, precision: Precision) -> Fields:
    """A server's `json_model_override_args`."""
    fields = _language_model_fields(model, precision)
    if "quantization_config" in (model.config.get("text_config") or {}):
        fields["quantization_config"] = None
    if model.config["architectures"][0].endswith("ForConditionalGeneration"):
        # With the second, SGLang loads no image processor, and builds no vision tower for Qwen3.5.
        fields = {"text_config": fields, "language_model_only": True}
    if model.is_quantized:
        fields["quantization_config"] = None
    return fields | launcher_fields(model)


def launcher_fields(model: ModelFolder) -> Fields:
    """The overrides that only our launcher acts on."""
    architecture = model.architecture
    family = family_name(model)
    fields: Fields = {}
    windows = [spec.attention.window for spec in architecture.layer_specs]
    # SGLang's Gemma 3 and gpt-oss follow layer_types. Its Gemma 2 always alternates, and the others have no windows.
    if family == "Gemma2" or (any(windows) and family not in ("Gemma3", "GptOss")):
        fields[WINDOWS_FIELD] = windows
    attention = architecture.layer_specs[0].attention
    if isinstance(attention, Latent) and attention.norm != architecture.final_norm:
        fields[LATENT_EPS_FIELD] = attention.norm.eps
    return fields


def _language_model_fields(model: ModelFolder, precision: Precision) -> Fields:
    architecture = model.architecture
    match family_name(model):
        case "BailingMoe" | "BailingMoeV2":
            # Only SGLang's Ling lets the router's type be set.
            return _ling_fields(model) | {"router_dtype": "fp32" if precision.fp32_router else None}
        case "DeepseekV2" | "DeepseekV3" | "Glm4Moe" | "Glm4MoeLite":
            return _deepseek_fields(architecture)
        case "Qwen3Next" | "Qwen3_5" | "Qwen3_5Moe":
            return _qwen_hybrid_fields(architecture)
        case "Gemma2" | "Gemma3":
            return _gemma_fields(architecture)
        case "GptOss":
            return _gpt_oss_fields(architecture)
        case _:
            return _llama_fields(model)


def _llama_fields(model: ModelFolder) -> Fields:
    config = model.config
    rope = softmax_attention(model.architecture)[0].rope
    fields: Fields = {key: value for key, value in _LLAMA_FIELDS.items() if config.get(key, value) != value}
    is_misread = config.get("original_max_position_embeddings") or rope.attention_factor or _states_mscale(rope)
    if rope.rope_type != "default" and is_misread:
        fields["rope_parameters"] = _rope_parameters(rope)
    return fields


def _deepseek_fields(architecture: Architecture) -> Fields:
    attention = softmax_attention(architecture)[0]
    experts = architecture.experts
    fields: Fields = {"hidden_act": "silu", "moe_layer_freq": 1, "first_k_dense_replace": architecture.layers}
    if isinstance(attention, Latent):
        fields |= _only_rope(attention.rope) | {"rope_interleave": attention.interleaved}
    else:
        fields |= _only_rope(attention.rope) | {"partial_rotary_factor": attention.rope.dims / attention.head_dim}
    if not experts:
        return fields
    return fields | {
        "first_k_dense_replace": min(experts.layers),
        "n_routed_experts": experts.count,
        "n_shared_experts": experts.shared_width // experts.width,
        "scoring_func": experts.score,
        "topk_method": "noaux_tc" if experts.selection_bias else "group_limited_greedy",
        "n_group": experts.groups,
        "topk_group": experts.top_groups,
        "norm_topk_prob": experts.normalize,
    }


def _qwen_hybrid_fields(architecture: Architecture) -> Fields:
    attention: Any = softmax_attention(architecture)[0]
    fields = _only_rope(attention.rope) | {
        "rope_theta": attention.rope.rope_theta,
        "partial_rotary_factor": attention.rope.dims / attention.head_dim,
        "full_attention_interval": softmax_layers(architecture)[0] + 1,
        "hidden_act": "silu",
        "attn_output_gate": True,
        "output_gate_type": None,
    }
    if experts := architecture.experts:
        fields |= {"num_experts": experts.count, "norm_topk_prob": experts.normalize}
    return fields


def softmax_layers(architecture: Architecture) -> list[int]:
    """The numbers of the layers that are not gated delta nets."""
    specs = architecture.layer_specs
    return [layer for layer, spec in enumerate(specs) if not isinstance(spec.attention, GatedDeltaNet)]


def _gemma_fields(architecture: Architecture) -> Fields:
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "final_logit_softcapping": architecture.logit_soft_cap,
        "sliding_window": _window(architecture),
    }


def _gpt_oss_fields(architecture: Architecture) -> Fields:
    return _only_rope(softmax_attention(architecture)[0].rope) | {
        "hidden_act": "silu",
        "hidden_act_alpha": architecture.layer_specs[0].mlp.activation.sharpness,
        "sliding_window": _window(architecture),
    }


def _window(architecture: Architecture) -> int:
    """For the families in which SGLang needs a number, even if no layer has a window."""
    return max(spec.attention.window or 0 for spec in architecture.layer_specs) or architecture.max_positions


def _only_rope(rope: Rope) -> Fields:
    """SGLang merges an override into the config's RoPE section, unless that was first cleared under its other name."""
    parameters = _rope_parameters(rope)
    if rope.rope_type == "yarn":
        parameters |= _whole_amplitude(rope)
    return {"rope_scaling": None, "rope_parameters": parameters}


def _rope_parameters(rope: Rope) -> Fields:
    parameters = rope.model_dump(exclude={"dims"}, exclude_unset=True) | {"rope_type": rope.rope_type}
    if _states_mscale(rope):
        return parameters | _whole_amplitude(rope)
    if rope.attention_factor:  # SGLang ignores it, and multiplies YaRN's usual factor by attn_factor.
        parameters["attn_factor"] = rope.amplitude() / rope.model_copy(update={"attention_factor": None}).amplitude()
    return parameters


def _states_mscale(rope: Rope) -> bool:
    return bool({"mscale", "mscale_all_dim"} & rope.model_fields_set)


def _whole_amplitude(rope: Rope) -> Fields:
    """SGLang's two YaRNs and transformers' treat a missing or zero mscale in three ways. Equal ones cancel in all."""
    return {"mscale": rope.mscale_all_dim, "mscale_all_dim": rope.mscale_all_dim, "attn_factor": rope.amplitude()}


def _ling_fields(model: ModelFolder) -> Fields:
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
