"""Tiny models whose matrices are whole FP8 blocks, and their FP8 weights according to transformers' quantiser."""

import re
from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.published import rewritten
from tests.support.references import stored_tensors

FP8 = {"rollout.quantization": "fp8"}
_SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 128}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_TOP = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_MOE = _TOP | {"num_experts": 4}
_SHARED = _MOE | {"shared_expert_intermediate_size": 256}
_GROUPS = {"n_group": 2, "topk_group": 1}
_DEEPSEEK = _TOP | _GROUPS | {"n_routed_experts": 4}
_LATENT = {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 128}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MULTIMODAL = _DELTA | {"rope_parameters": None}
SIZES = {
    **{family: {} for family in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3")},
    "qwen3_moe_all_routed": _MOE,
    "qwen2_moe": _SHARED,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite_moe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "ling_lite": _MOE,
    "ling_2": _MOE | _GROUPS,
    "deepseek_v2": _DEEPSEEK | _LATENT,
    "deepseek_v3": _DEEPSEEK | _LATENT | {"q_lora_rank": 128},
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK | _LATENT | {"q_lora_rank": 128},
    "qwen3_next": _SHARED | _DELTA,
    "qwen3_5": _MULTIMODAL,
    "qwen3_5_moe": _SHARED | _MULTIMODAL,
}
# By their published names, apart from the product's roles.
_PROJECTION = re.compile(
    r"(?<!kv_b)_proj(_with_mqa|_qkvz?|_z)?(\.weight)?$|\.(query_key_value|dense|w[123]|(in|out)put_linear)\.weight$"
)


def blocky(tiny_model, family, **changes):
    return tiny_model(family, **_SHAPE | SIZES[family] | changes)


def quantized(tensors, kept="^$"):
    """A model's tensors as an FP8 checkpoint has them. Projections whose names match `kept` stay as they are."""
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    result = dict(tensors)
    for name, tensor in tensors.items():
        if _PROJECTION.search(name) and not re.search(kept, name) and "visual" not in name and "vision" not in name:
            rows, columns = tensor.shape[-2:]
            # transformers takes only whole blocks.
            result |= quantizer.convert({name: torch.nn.functional.pad(tensor, (0, -columns % 128, 0, -rows % 128))})
            result[name] = result[name][..., :rows, :columns]
    return result


def dequantized(tensors):
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale_inv")}
    for name, values in result.items():
        if (scales := tensors.get(name + "_scale_inv")) is not None:
            each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
            result[name] = values.float() * each[..., : values.shape[-2], : values.shape[-1]]
    return result


def rounded_model(folder, target, kept="^$"):
    """The plain model that the FP8 weights of the one in `folder` stand for."""
    return rewritten(folder, target, dequantized(quantized(stored_tensors(folder), kept)))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].contiguous().view(torch.uint8), tensor.contiguous().view(torch.uint8)), name
