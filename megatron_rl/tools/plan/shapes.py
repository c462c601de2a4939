"""The shapes of the recipes' models, for planning where the hub is out of reach or the model is gated."""

import logging
from pathlib import Path
from typing import Any

from moe.errors import ModelError
from moe.families import read_config
from moe.folder import ModelFolder
from moe.opening import open_model

_log = logging.getLogger(__name__)
_MODEL_TYPES = {
    "BailingMoe": "bailing_moe",
    "GraniteMoe": "granitemoe",
    "Llama": "llama",
    "Qwen2": "qwen2",
    "Qwen3Moe": "qwen3_moe",
}


def _shape(
    family: str, vocabulary: int, hidden: int, layers: int, heads: tuple[int, int], **more: Any
) -> dict[str, Any]:
    return {
        "architectures": [family + "ForCausalLM"],
        "model_type": _MODEL_TYPES[family],
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
    } | more


_LING_LITE = {"num_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "num_shared_experts": 2}
_QWEN3_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144}
_GRANITE_MOE = {
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
PUBLISHED = {
    **dict.fromkeys(
        ("inclusionAI/Ling-lite", "inclusionAI/Ling-lite-1.5", "inclusionAI/Ring-lite"),
        _shape("BailingMoe", 126464, 2048, 28, (16, 4), **_LING_LITE),
    ),
    "Qwen/Qwen3-30B-A3B": _shape("Qwen3Moe", 151936, 2048, 48, (32, 4), **_QWEN3_MOE),
    "ibm-granite/granite-3.1-1b-a400m-instruct": _shape("GraniteMoe", 49155, 1024, 24, (16, 8), **_GRANITE_MOE),
    "Qwen/Qwen2.5-7B": _shape("Qwen2", 152064, 3584, 28, (28, 4), intermediate_size=18944),
    "meta-llama/Llama-3.1-8B-Instruct": _shape("Llama", 128256, 4096, 32, (32, 8), intermediate_size=14336),
    **dict.fromkeys(
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", "nvidia/Nemotron-Research-Reasoning-Qwen-1.5B"),
        _shape("Qwen2", 151936, 1536, 28, (12, 2), intermediate_size=8960),
    ),
}


def open_shape(source: str) -> tuple[ModelFolder, bool]:
    """Open a model's config alone, or else its published shape, and say whether it is the model's own config."""
    try:
        return open_model(source), True
    except ModelError:
        if source not in PUBLISHED:
            raise
    _log.warning("The hub did not supply %s, so this uses its published shape.", source)
    return published_shape(source), False


def published_shape(source: str) -> ModelFolder:
    return ModelFolder(source, Path(source), PUBLISHED[source], *read_config(PUBLISHED[source], source))
