"""Makes Qwen3-MoE models with random weights and a tokenizer of bytes. They need no download."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from moe.errors import InputError
from moe.families import read_config
from moe.writer import write_model

_CONTROL_TOKENS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Runs know their model by its content. To change this one, add a new name.
_TINY_MOE: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 256 + len(_CONTROL_TOKENS) + len(_TAGS),
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 256,
}
_STD = 0.05


def tiny_moe() -> Path:
    """The built-in model's folder, in the hub's cache. It is made on first use."""
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("megatron-rl", "models") / "tiny-moe"
    if not (folder / "config.json").exists():
        with suppress(InputError, OSError):  # Another process may have been first. If not, reading it says what failed.
            write_random_model(folder)
    return folder


def write_random_model(target: Path, dtype: torch.dtype = torch.float32, **changes: Any) -> None:
    """Write a model like the built-in one. `changes` replace fields of its config.json."""
    config = _TINY_MOE | changes
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        return (torch.ones(shape) if len(shape) == 1 else _STD * torch.randn(shape, generator=generator)).to(dtype)

    table = read_config(config, str(target))[1]
    with tempfile.TemporaryDirectory() as tokenizer:
        _write_tokenizer(Path(tokenizer))
        buckets = ([(name, draw(stored.shape))] for name, stored in table.items())
        write_model(target, buckets, config, dtype, companions=Path(tokenizer))


def _write_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    end = _CONTROL_TOKENS[0]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
