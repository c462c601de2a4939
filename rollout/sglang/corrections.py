"""Corrects the model that SGLang builds, where no argument or config field makes it compute what the trainer does.

The values arrive as fields of our own among the config's overrides, so that each of a server's processes has them.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rollout.sglang.fp8_corrections import FP8_FIELD, correct_fp8_model

WINDOWS_FIELD = "megatron_rl_windows"
"""Each layer's sliding window, or None."""
LATENT_EPS_FIELD = "megatron_rl_latent_norm_eps"
"""The epsilon of the latent vectors' norms, for which SGLang would take `rms_norm_eps`."""


def build_corrected(build: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function with which SGLang builds a model, before it loads weights or captures CUDA graphs."""
    config = model_config.hf_config
    # gpt-oss and Qwen3-Next make some weights in the checkpoint's type, and the rest in the server's.
    config.dtype = model_config.dtype
    model_config.hf_text_config.dtype = model_config.dtype
    model = build(model_config, *args, **kwargs)
    if windows := getattr(config, WINDOWS_FIELD, None):
        _set_windows(model, windows)
    if eps := getattr(config, LATENT_EPS_FIELD, None):
        for name, module in model.named_modules():
            if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
                module.variance_epsilon = eps
    if getattr(config, FP8_FIELD, False):
        correct_fp8_model(model)
    if hasattr(model, "vision_tower") and model_config.is_lm_only:
        model.load_weights = partial(_load_language_model, model.load_weights)
    if hasattr(model, "get_attention_sliding_window_size"):
        # FlashInfer's other prefill kernel is given no window when a prompt has no cached prefix.
        os.environ["SGLANG_FLASHINFER_USE_PAGED"] = "1"
    return model


def _load_language_model(load: Callable[..., Any], weights: Iterable[tuple[str, Any]]) -> Any:
    """SGLang's Gemma 3 always builds its vision tower, and stops at the names under which transformers 5 saves it."""
    return load((name, tensor) for name, tensor in weights if "language_model" in name)


def _set_windows(model: Any, windows: list[int | None]) -> None:
    """SGLang counts a window without the token itself, and writes -1 for none."""
    sizes = [window - 1 if window else -1 for window in windows]
    for layer, size in zip(model.model.layers, sizes, strict=True):
        if hasattr(layer, "self_attn"):  # Another pipeline stage's layer is empty.
            layer.self_attn.attn.sliding_window_size = size
    # Some attention backends prepare for windows only if the model has this method.
    model.get_attention_sliding_window_size = lambda: max(sizes) if any(windows) else None
