"""Builds this rank's pipeline stages as stock `GPTModel`s."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from megatron_rl.actor.compat import cuda_means_cpu
from megatron_rl.actor.deepep import require_deepep
from megatron_rl.actor.experts import GroupedExperts
from megatron_rl.actor.fused import SwiGLU
from megatron_rl.actor.layers import PackedAttention, RMSNorm, scaled_residual, with_rotation
from megatron_rl.actor.offload import forget_routing
from megatron_rl.actor.router import Router, feed_router
from megatron_rl.batching.planning import round_up
from megatron_rl.runtime.layout import stage_layers
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.errors import ConfigError
from moe.architecture import Architecture


def build_stages(run_spec: RunSpec, device: torch.device) -> list[GPTModel]:
    """One model per interleaved stage, with its weights still unset."""
    config = transformer_config(run_spec)
    chunks = config.virtual_pipeline_model_parallel_size
    with cuda_means_cpu():
        return [_build_stage(run_spec, config, device, chunk) for chunk in (range(chunks) if chunks else [None])]


def transformer_config(run_spec: RunSpec) -> TransformerConfig:
    options = run_spec.config.model.megatron.for_model()
    if "attention_backend" in options:
        options["attention_backend"] = AttnBackend[options["attention_backend"]]
    if options.get("moe_token_dispatcher_type") == "flex":
        require_deepep(options.get("moe_flex_dispatcher_backend", "deepep"))
    fields = _shape_fields(run_spec.model.architecture) | _parallel_fields(run_spec) | _run_fields(run_spec)
    try:
        return TransformerConfig(**fields | options)
    except (AssertionError, ImportError, ValueError) as error:
        raise ConfigError(f"Megatron refuses this layout or these model.megatron settings: {error}") from None


def _shape_fields(model: Architecture) -> dict[str, Any]:
    fields = {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.mlp_width,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "softmax_scale": model.attention_scale,
        "qk_layernorm": model.qk_norm,
        "add_qkv_bias": model.qkv_bias,
        "add_bias_linear": False,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
    }
    if model.experts is None:
        return fields
    return fields | {
        "num_moe_experts": model.experts.count,
        "moe_router_topk": model.experts.top_k,
        "moe_ffn_hidden_size": model.experts.width,
        "moe_shared_expert_intermediate_size": model.experts.shared_width or None,
        "moe_layer_freq": [int(layer in model.experts.layers) for layer in range(model.layers)],
        "moe_router_load_balancing_type": "none",
        "moe_router_pre_softmax": True,  # Unused by our router, but Megatron insists on it for top-1.
    }


def _parallel_fields(run_spec: RunSpec) -> dict[str, Any]:
    parallel = run_spec.config.parallel
    fields: dict[str, Any] = {
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.tp > 1,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": run_spec.expert_tensor_size,
        "pipeline_model_parallel_size": parallel.pp,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    if parallel.pp > 1:
        stages = [["decoder"] * count for count in stage_layers(parallel, run_spec.model.architecture.layers)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        fields |= {"pipeline_model_parallel_layout": stages, "pipeline_dtype": run_spec.dtype}
    if parallel.vpp > 1:
        # With two pipeline ranks, batched sends reach the wrong interleaved stage and gradients are silently wrong.
        fields |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
        fields |= {"virtual_pipeline_model_parallel_size": parallel.vpp}
    return fields


def _run_fields(run_spec: RunSpec) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "params_dtype": run_spec.dtype,
        "bf16": run_spec.dtype == torch.bfloat16,
        "moe_router_dtype": "fp32" if run_spec.precision.fp32_router else None,
        "perform_initialization": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        # Megatron then sums gradients over micro-batches and ranks, and leaves the scaling to our token weights.
        "calculate_per_token_loss": True,
        "gradient_accumulation_fusion": run_spec.hardware.apex and not run_spec.config.model.freeze,
        "transformer_impl": "transformer_engine" if run_spec.use_te else "local",
    }
    if run_spec.use_te and run_spec.model.architecture.experts:
        fields |= {"moe_grouped_gemm": not run_spec.config.model.freeze, "moe_permute_fusion": True}
    # Under this name, Megatron hands the whole of SwiGLU to an MLP's activation_func.
    fields["use_te_activation_func"] = not (run_spec.use_te or run_spec.config.model.megatron.bias_activation_fusion)
    if run_spec.config.trainer.recompute:
        fields |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return fields


def _build_stage(run_spec: RunSpec, config: TransformerConfig, device: torch.device, chunk: int | None) -> GPTModel:
    model = run_spec.model.architecture
    stage = GPTModel(
        config,
        _layer_specs(run_spec, config, device, chunk),
        vocab_size=round_up(model.vocab_size, config.tensor_model_parallel_size),
        max_sequence_length=model.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=model.tied_head and not run_spec.is_critic,
        position_embedding_type="none",
        vp_stage=chunk,
    ).to(device)
    if stage.post_process and run_spec.is_critic:
        stage.output_layer = nn.Module()
        stage.output_layer.value = nn.Parameter(torch.zeros(1, model.hidden_size, device=device, dtype=run_spec.dtype))
    if stage.pre_process:
        # Were a frozen embedding to end the graph, recomputed layers would silently get no gradients, and ranks that
        # share a layer might disagree on whether it has a backward pass.
        anchored = config.recompute_granularity is not None or torch.distributed.get_world_size() > 1
        stage.embedding.register_forward_hook(partial(_finish_embedding, model.embedding_scale, anchored))
    for mlp in (module for module in stage.modules() if isinstance(module, MLP) and config.use_te_activation_func):
        mlp.activation_func = SwiGLU.apply
    for layer in stage.decoder.layers:
        if isinstance(layer.mlp, MoELayer):
            layer.register_forward_pre_hook(feed_router, with_kwargs=True)
            layer.mlp.register_forward_hook(forget_routing)
    return stage


def _finish_embedding(scale: float, anchored: bool, module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
    embedded = embedded * scale
    return embedded.requires_grad_() if anchored and torch.is_grad_enabled() else embedded


def _layer_specs(
    run_spec: RunSpec, config: TransformerConfig, device: torch.device, chunk: int | None
) -> TransformerBlockSubmodules:
    model = run_spec.model.architecture
    block = get_gpt_decoder_block_spec(config, run_spec.use_te, normalization="RMSNorm", vp_stage=chunk)
    # Layers of one kind share a spec, which must be changed only once.
    for layer in {id(spec): spec.submodules for spec in block.layer_specs}.values():
        attention = layer.self_attention.submodules
        stock_attention = run_spec.use_te and not run_spec.packing.share_prompts
        attention.core_attention = with_rotation(attention.core_attention) if stock_attention else PackedAttention
        layer.self_attn_bda = layer.mlp_bda = scaled_residual(model.residual_scale)
        if model.experts and layer.mlp.func is MoELayer:
            layer.mlp.keywords["submodules"].router = partial(Router, model.experts, device)
            if not run_spec.use_te:
                parts = layer.mlp.keywords["submodules"]
                parts.experts = partial(GroupedExperts, **parts.experts.keywords)
        if not run_spec.use_te:
            block.layer_norm = layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
            if model.qk_norm:
                attention.q_layernorm = attention.k_layernorm = RMSNorm
    return block
