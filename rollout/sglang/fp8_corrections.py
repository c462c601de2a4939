"""Prepares the FP8 model that SGLang builds for weight syncs. SGLang's FP8 code expects to load a checkpoint once."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

FP8_FIELD = "megatron_rl_fp8"
"""A field of our own among the config's overrides. It is true if weight syncs fill the model with FP8 weights."""
_GRANITE_SCALES = {
    "input_linear.weight_scale_inv": ("gate_proj", "up_proj"),
    "output_linear.weight_scale_inv": ("down_proj",),
}

type _Weights = Iterable[tuple[str, Any]]


def correct_fp8_model(model: Any) -> None:
    _require_plain_weights(model)
    _drop_cache_scales(model)
    match type(model).__name__:
        case "LlamaForCausalLM" | "MistralForCausalLM":
            model.load_weights = partial(_load_llama, model, model.load_weights)
        case "GraniteMoeForCausalLM":
            load = model.load_weights
            model.load_weights = lambda weights: load(_with_scales_by_expert(weights))


def _require_plain_weights(model: Any) -> None:
    """SGLang repacks FP8 weights for some kernels, and has no way back to the form that a sync writes."""
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.quantization import fp8

    for method in (getattr(module, "quant_method", None) for module in model.modules()):
        uses_deep_gemm = isinstance(method, fp8.Fp8MoEMethod) and method.is_deepgemm_moe_runner_backend_enabled()
        if isinstance(method, fp8.Fp8LinearMethod):
            uses_deep_gemm = method.w8a8_block_fp8_linear is fp8.deepgemm_w8a8_block_fp8_linear_with_fallback
            if method.use_marlin:
                raise ValueError("FP8 rollouts need a GPU with FP8 arithmetic. Set rollout.quantization=null")
        if uses_deep_gemm and deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0:
            raise ValueError(
                "On this GPU DeepGEMM needs requantised weights, which can take no weight sync. "
                "Choose another fp8_gemm_backend and moe_runner_backend, such as triton"
            )


def _drop_cache_scales(model: Any) -> None:
    """An FP8 model has scales for its KV cache. No sync brings them, so they would be garbage once it has slept."""
    from sglang.srt.layers.radix_attention import RadixAttention

    for module in model.modules():
        if isinstance(module, RadixAttention):
            module.quant_method = module.k_scale = module.v_scale = None


def _load_llama(model: Any, load: Callable[..., Any], weights: _Weights) -> Any:
    """SGLang's Llama renames each `weight_scale_inv` to `weight_scale`, and then finds no such parameter."""
    renamed = [(name.removesuffix("_inv"), parameter) for name, parameter in model.named_parameters()]
    with mock.patch.object(model, "named_parameters", lambda: renamed):
        return load(weights)


def _with_scales_by_expert(weights: _Weights) -> Iterator[tuple[str, Any]]:
    """SGLang's Granite splits the tensors that hold all experts, but takes scales only for one matrix at a time."""
    for name, tensor in weights:
        layer, module, rest = name.partition(".block_sparse_moe.")
        matrices = _GRANITE_SCALES.get(rest)
        if matrices is None:
            yield name, tensor
            continue
        for expert, own in enumerate(tensor):
            for matrix, scales in zip(matrices, own.chunk(len(matrices)), strict=True):
                yield f"{layer}{module}experts.{expert}.{matrix}.weight_scale_inv", scales
