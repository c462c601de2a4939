"""Builds this rank's pipeline stages as stock `GPTModel`s."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_decoder_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules, get_transformer_layer_offset
from torch import Tensor, nn

from megatron_rl.actor import gated_delta, grouped_query, latent
from megatron_rl.actor.compat import cuda_means_cpu
from megatron_rl.actor.deepep import require_deepep
from megatron_rl.actor.dispatcher import DirectDispatcher
from megatron_rl.actor.experts import GroupedExperts
from megatron_rl.actor.fused import swiglu
from megatron_rl.actor.groups import parallel_sizes
from megatron_rl.actor.layers import AddToResidual, RMSNorm
from megatron_rl.actor.offload import forget_routing
from megatron_rl.actor.router import Router, feed_router
from megatron_rl.actor.te_experts import SwiGLUExperts
from megatron_rl.batching.planning import round_up
from megatron_rl.runtime.communication import dispatches_directly
from megatron_rl.runtime.layout import stage_layers
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.errors import ConfigError
from moe.activation import Activation
from moe.architecture import Architecture, Experts, LayerSpec, Norm
from moe.gated_delta import GatedDeltaNet
from moe.grouped_query import GroupedQuery
from moe.latent import Latent

_ATTENTION_KINDS: dict[type, Any] = {GroupedQuery: grouped_query, Latent: latent, GatedDeltaNet: gated_delta}
"""For each kind of attention, the module that has its `config_fields` and `adapt_spec`."""


def build_stages(run_spec: RunSpec, device: torch.device) -> list[GPTModel]:
    """One model per interleaved stage, with its weights still unset."""
    config = transformer_config(run_spec)
    chunks = config.virtual_pipeline_model_parallel_size
    with cuda_means_cpu():
        return [_build_stage(run_spec, config, device, chunk) for chunk in (range(chunks) if chunks else [None])]


def transformer_config(run_spec: RunSpec) -> TransformerConfig:
    """The whole model's config, whose `get_config_for_layer` gives Megatron each layer's own."""
    model = run_spec.model.architecture
    options = run_spec.config.model.megatron.for_model()
    if "attention_backend" in options:
        options["attention_backend"] = AttnBackend[options["attention_backend"]]
    if options.get("moe_token_dispatcher_type") == "flex":
        require_deepep(options.get("moe_flex_dispatcher_backend", "deepep"))
    layer_fields = {spec: _layer_fields(spec, run_spec) for spec in model.layer_specs}
    fields = _model_fields(model) | _parallel_fields(run_spec) | _run_fields(run_spec) | options
    for own in layer_fields.values():  # Outside the layers, Megatron must know what any of them has, such as experts.
        fields |= own
    try:
        by_spec = {spec: TransformerConfig(**fields | own) for spec, own in layer_fields.items()}
        config = TransformerConfig(**fields | _norm_fields(model.final_norm), heterogeneous_block_specs=True)
    except (AssertionError, ImportError, ValueError) as error:
        raise ConfigError(f"Megatron refuses this layout or these model.megatron settings: {error}") from None
    config.get_config_for_layer = lambda number: by_spec[model.layer_specs[number - 1]]  # Megatron counts from 1.
    return config


def _model_fields(model: Architecture) -> dict[str, Any]:
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "add_bias_linear": False,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "moe_layer_freq": [int(isinstance(spec.mlp, Experts)) for spec in model.layer_specs],
    }


def _norm_fields(norm: Norm) -> dict[str, Any]:
    return {"layernorm_epsilon": norm.eps, "layernorm_zero_centered_gamma": norm.zero_centered}


def _activation_fields(activation: Activation, run_spec: RunSpec) -> dict[str, Any]:
    is_ours = activation.is_swiglu and not run_spec.config.model.megatron.bias_activation_fusion
    return {
        "activation_func": F.silu if activation.is_swiglu else activation.of_gate,
        "activation_func_clamp_value": activation.limit,
        "glu_linear_offset": activation.offset,
        # Under this name, Megatron hands the whole of SwiGLU to an MLP's activation_func.
        "use_te_activation_func": is_ours,
    }


def _layer_fields(spec: LayerSpec, run_spec: RunSpec) -> dict[str, Any]:
    mlp = spec.mlp
    fields = _ATTENTION_KINDS[type(spec.attention)].config_fields(spec.attention)
    fields |= _norm_fields(spec.norm) | _activation_fields(mlp.activation, run_spec)
    if not isinstance(mlp, Experts):
        return fields | {"ffn_hidden_size": mlp.width}
    return fields | {
        "num_moe_experts": mlp.count,
        "moe_router_topk": mlp.top_k,
        "moe_ffn_hidden_size": mlp.width,
        "moe_shared_expert_intermediate_size": mlp.shared_width or None,
        "moe_shared_expert_gate": mlp.shared_gate,
        "moe_router_load_balancing_type": "none",
        "moe_router_pre_softmax": True,  # Unused by our router, but Megatron insists on it for top-1.
    }


def _parallel_fields(run_spec: RunSpec) -> dict[str, Any]:
    parallel = run_spec.config.parallel
    fields = parallel_sizes(run_spec) | {
        "sequence_parallel": parallel.tp > 1,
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
    return fields


def _run_fields(run_spec: RunSpec) -> dict[str, Any]:
    settings = run_spec.config.model
    fields = {
        "params_dtype": run_spec.dtype,
        "bf16": run_spec.dtype == torch.bfloat16,
        "moe_router_dtype": "fp32" if run_spec.precision.fp32_router else None,
        "perform_initialization": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        # Megatron then sums gradients over micro-batches and ranks, and leaves the scaling to our token weights.
        "calculate_per_token_loss": True,
        "gradient_accumulation_fusion": run_spec.hardware.apex and not (settings.freeze or settings.lora),
        "transformer_impl": "transformer_engine" if run_spec.use_te else "local",
    }
    if run_spec.use_te and run_spec.model.architecture.experts:
        fields |= {"moe_grouped_gemm": run_spec.groups_experts, "moe_permute_fusion": True}
    if run_spec.config.trainer.recompute:
        fields |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return fields


def _build_stage(run_spec: RunSpec, config: TransformerConfig, device: torch.device, chunk: int | None) -> GPTModel:
    model = run_spec.model.architecture
    stage = GPTModel(
        config,
        _block_spec(run_spec, config, device, chunk),
        vocab_size=round_up(model.vocab_size, config.tensor_model_parallel_size),
        max_sequence_length=model.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=model.tied_head and run_spec.role not in ("critic", "teacher"),
        position_embedding_type="none",
        vp_stage=chunk,
    ).to(device)
    if stage.post_process and run_spec.is_critic:
        stage.output_layer = nn.Module()
        stage.output_layer.value = nn.Parameter(torch.zeros(1, model.hidden_size, device=device, dtype=run_spec.dtype))
    if stage.post_process and run_spec.role == "teacher":
        stage.output_layer = nn.Module()  # RankTeacher keeps the head apart, split as the policy's is.
    if stage.pre_process:
        # Were a frozen embedding to end the graph, recomputed layers would silently get no gradients, and ranks that
        # share a layer might disagree on whether it has a backward pass.
        force_grad = config.recompute_granularity is not None or torch.distributed.get_world_size() > 1
        scale = model.embedding_scale_in(run_spec.dtype)
        stage.embedding.register_forward_hook(partial(_finish_embedding, scale, force_grad))
    for module in stage.modules():
        if isinstance(module, MLP) and module.config.use_te_activation_func:
            del module.activation_func  # With Transformer Engine it is a module, which no function can replace.
            module.activation_func = swiglu
    for layer in stage.decoder.layers:
        if layer.is_moe_layer:
            layer.register_forward_pre_hook(feed_router, with_kwargs=True)
            layer.mlp.register_forward_hook(forget_routing)
            if dispatches_directly(run_spec, run_spec.config.parallel):
                own = layer.mlp.local_expert_indices
                layer.mlp.token_dispatcher = DirectDispatcher(len(own), own, layer.mlp.config, layer.pg_collection)
            for parameter in layer.mlp.experts.parameters():
                # Megatron would sum an output bias's gradient over tensor ranks, which hold other experts or tokens.
                parameter.sequence_parallel = False
    return stage


def _finish_embedding(scale: float, force_grad: bool, module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
    embedded = embedded * scale
    return embedded.requires_grad_() if force_grad and torch.is_grad_enabled() else embedded


def _block_spec(
    run_spec: RunSpec, config: TransformerConfig, device: torch.device, chunk: int | None
) -> TransformerBlockSubmodules:
    """Megatron's spec for one pipeline stage, with each of its layers made from our spec of that layer."""
    model = run_spec.model.architecture
    use_te = run_spec.use_te
    block = get_gpt_decoder_block_spec(config, use_te, "RMSNorm", vp_stage=chunk)
    for index in range(len(block.layer_specs)):
        number = get_transformer_layer_offset(config, chunk) + index
        spec = model.layer_specs[number]
        layer_config = config.get_config_for_layer(number + 1)
        stock = get_gpt_decoder_layer_specs(layer_config, use_te, "RMSNorm")[number]
        block.layer_specs[index] = stock
        layer = stock.submodules
        residual = {"config": layer_config, "scale": model.residual_scale, "has_norm": spec.norms_outputs}
        layer.self_attn_bda = layer.mlp_bda = ModuleSpec(module=AddToResidual, params=residual)
        if not use_te:
            block.layer_norm = layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
        elif run_spec.adapter:
            _separate_norms(layer, spec)
        elif "input_layernorm" not in spec.attention.fused_norms.values():
            layer.input_layernorm = get_backend("transformer_engine").layer_norm(rms_norm=True)
        _ATTENTION_KINDS[type(spec.attention)].adapt_spec(layer, spec.attention, run_spec)
        if model.experts and number in model.experts.layers:
            moe = layer.mlp.keywords["submodules"]
            moe.router = partial(Router, model.experts, device)
            if not use_te:
                moe.experts = partial(GroupedExperts, model.experts, **moe.experts.keywords)
            elif layer_config.moe_grouped_gemm and layer_config.use_te_activation_func and not model.experts.biased:
                moe.experts = partial(SwiGLUExperts, **moe.experts.keywords)
    return block


def _separate_norms(layer: TransformerLayerSubmodules, spec: LayerSpec) -> None:
    """Transformer Engine fuses a norm into the linear layer after it, and an adapter needs that norm's output."""
    backend = get_backend("transformer_engine")
    layer.input_layernorm = backend.layer_norm(rms_norm=True)
    layer.self_attention.submodules.linear_qkv = backend.column_parallel_linear()
    if not isinstance(spec.mlp, Experts):
        layer.pre_mlp_layernorm = backend.layer_norm(rms_norm=True)
        layer.mlp.keywords["submodules"].linear_fc1 = backend.column_parallel_linear()
