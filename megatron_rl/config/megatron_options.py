"""The `model.megatron` section: settings handed to Megatron-Core under its own names.

Only settings that change speed, memory or precision are listed. The rest of Megatron's config either follows from the
checkpoint or would change the loss behind the trainer's back.
"""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from megatron_rl.config.fields import Section

_DDP_KEYS = {"overlap_grad_reduce", "overlap_param_gather", "bucket_size"}
_TE_KEYS = frozenset({"fp8", "moe_grouped_gemm", "moe_permute_fusion", "attention_backend", "cp_comm_type"})
_TE_RECOMPUTE = frozenset({"layernorm", "moe_act"})
_REQUIRED_KEYS = {
    "fp8_recipe": "fp8",
    "first_last_layers_bf16": "fp8",
    "num_layers_at_start_in_bf16": "first_last_layers_bf16",
    "num_layers_at_end_in_bf16": "first_last_layers_bf16",
    "moe_flex_dispatcher_backend": "moe_token_dispatcher_type",
    "recompute_modules": "recompute_granularity",
    "bucket_size": "overlap_grad_reduce",
}


class MegatronOptions(Section):
    """Settings for Megatron-Core, under Megatron's own names. They change only speed, memory or precision."""

    fp8: Literal["e4m3", "hybrid"] | None = None
    """Run matrix products in FP8, in this format. It needs `model.backend=te`."""
    fp8_recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """How FP8 tensors are scaled."""
    first_last_layers_bf16: bool | None = None
    """With FP8, keep the first and the last layers in bf16."""
    num_layers_at_start_in_bf16: NonNegativeInt | None = None
    """How many of the first layers `first_last_layers_bf16` keeps in bf16."""
    num_layers_at_end_in_bf16: NonNegativeInt | None = None
    """How many of the last layers `first_last_layers_bf16` keeps in bf16."""
    attention_backend: Literal["auto", "flash", "fused", "unfused"] | None = None
    """The attention kernel that Transformer Engine uses. It needs `model.backend=te`."""
    cp_comm_type: Literal["p2p", "a2a"] | None = None
    """How context-parallel ranks exchange keys and values. It needs `model.backend=te`."""
    # Megatron's third dispatcher, allgather, needs packs of one length on all ranks.
    moe_token_dispatcher_type: Literal["alltoall", "flex"] | None = None
    """How tokens are sent to the ranks that hold their experts. `flex` needs `model.backend=te`."""
    moe_flex_dispatcher_backend: Literal["deepep", "hybridep"] | None = None
    """The communication library that the `flex` token dispatcher uses."""
    moe_grouped_gemm: bool | None = None
    """Run all of a rank's experts in one kernel. It needs `model.backend=te`, where it is on unless `model.freeze` is
    set without `model.lora`."""
    moe_permute_fusion: bool | None = None
    """Sort tokens by expert in a fused kernel. It needs `model.backend=te`, where it is on by default."""
    moe_shared_expert_overlap: bool | None = None
    """Compute the shared experts while tokens travel to the routed experts."""
    bias_activation_fusion: bool | None = None
    """Use Megatron's fused SwiGLU activation, which `torch.compile` builds, in place of the trainer's own."""
    gradient_accumulation_fusion: bool | None = None
    """Accumulate weight gradients in a fused kernel. It needs apex, with which it is on unless `model.freeze` or
    `model.lora` is set."""
    recompute_granularity: Literal["full", "selective"] | None = None
    """Whether the backward pass recomputes whole layers or only chosen modules. `trainer.recompute=true` is the short
    way to recompute whole layers."""
    recompute_method: Literal["uniform", "block"] | None = None
    """With `recompute_granularity=full`, `uniform` recomputes all layers in chunks, and `block` only the first layers
    of each pipeline stage."""
    recompute_num_layers: PositiveInt | None = None
    """The layers in each chunk with `recompute_method=uniform`, or the layers that each pipeline stage recomputes with
    `block`."""
    # Not "moe": it reruns a router outside its layer, where the router cannot learn which pack it is in.
    recompute_modules: list[Literal["core_attn", "layernorm", "mlp", "moe_act", "shared_experts"]] | None = None
    """The modules that `recompute_granularity=selective` recomputes. `layernorm` and `moe_act` need
    `model.backend=te`."""
    overlap_grad_reduce: bool | None = None
    """Reduce gradients between data-parallel ranks during the backward pass. On GPUs it is on unless `model.lora`
    is set."""
    overlap_param_gather: bool | None = None
    """With a distributed optimizer, gather the updated parameters during the next forward pass. On GPUs it is on
    wherever `overlap_grad_reduce` is."""
    bucket_size: PositiveInt | None = None
    """The number of parameters in each gradient reduction, with `overlap_grad_reduce`."""

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        for key, parent in _REQUIRED_KEYS.items():
            if getattr(self, key) and not getattr(self, parent):
                raise ValueError(f"model.megatron.{key} has no effect without model.megatron.{parent}")
        return self

    def for_model(self) -> dict[str, Any]:
        """The options that are set and belong in Megatron's TransformerConfig."""
        return self.model_dump(exclude_none=True, exclude=_DDP_KEYS)

    def for_data_parallel(self) -> dict[str, Any]:
        """The options that are set and belong in Megatron's DistributedDataParallelConfig."""
        return self.model_dump(exclude_none=True, include=_DDP_KEYS)

    def needing_transformer_engine(self) -> list[str]:
        """The options that are set and work only with `model.backend=te`."""
        keys = [key for key, value in self.for_model().items() if value and key in _TE_KEYS]
        keys += [f"recompute_modules={name}" for name in self.recompute_modules or [] if name in _TE_RECOMPUTE]
        if self.moe_token_dispatcher_type == "flex":
            keys.append("moe_token_dispatcher_type=flex")
        return keys
