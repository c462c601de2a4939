"""The `model.megatron` section: settings handed to Megatron-Core under its own names.

Only settings that change speed, memory or precision are listed. The rest of Megatron's config either follows from the
checkpoint or would change the loss behind the trainer's back.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

_DDP_KEYS = frozenset({"overlap_grad_reduce", "bucket_size"})
_TE_KEYS = frozenset({"fp8", "moe_grouped_gemm", "moe_permute_fusion", "attention_backend", "cp_comm_type"})
_TE_RECOMPUTE = frozenset({"layernorm", "moe_act"})
_PARENTS = {
    "fp8_recipe": "fp8",
    "first_last_layers_bf16": "fp8",
    "num_layers_at_start_in_bf16": "first_last_layers_bf16",
    "num_layers_at_end_in_bf16": "first_last_layers_bf16",
    "moe_flex_dispatcher_backend": "moe_token_dispatcher_type",
    "recompute_modules": "recompute_granularity",
    "bucket_size": "overlap_grad_reduce",
}


class MegatronOptions(BaseModel):
    """Settings for Megatron-Core, under its own names. They change speed, memory or precision only."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    fp8: Literal["e4m3", "hybrid"] | None = None
    """The format of FP8 matrix products. Needs `te`."""
    fp8_recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """How FP8 tensors are scaled."""
    first_last_layers_bf16: bool | None = None
    """With FP8, keep the outer layers in bf16."""
    num_layers_at_start_in_bf16: NonNegativeInt | None = None
    """How many of the first layers."""
    num_layers_at_end_in_bf16: NonNegativeInt | None = None
    """How many of the last layers."""
    attention_backend: Literal["auto", "flash", "fused", "unfused"] | None = None
    """The attention kernel. Needs `te`."""
    cp_comm_type: Literal["p2p", "a2a"] | None = None
    """How context-parallel ranks exchange keys and values. Needs `te`."""
    # Megatron's third dispatcher, allgather, needs packs of one length on all ranks.
    moe_token_dispatcher_type: Literal["alltoall", "flex"] | None = None
    """How tokens reach their experts. `flex` needs `te`."""
    moe_flex_dispatcher_backend: Literal["deepep", "hybridep"] | None = None
    """The library behind `flex`."""
    moe_grouped_gemm: bool | None = None
    """One kernel for a rank's experts. Needs `te`, and is on with it unless `model.freeze` is set."""
    moe_permute_fusion: bool | None = None
    """Fused sorting of tokens by expert. Needs `te`, and is on with it."""
    moe_shared_expert_overlap: bool | None = None
    """Compute shared experts while tokens travel."""
    bias_activation_fusion: bool | None = None
    """Megatron's fused SwiGLU."""
    gradient_accumulation_fusion: bool | None = None
    """Needs apex, and is on with it unless `model.freeze` is set."""
    recompute_granularity: Literal["full", "selective"] | None = None
    """Recompute whole layers, or chosen modules. `trainer.recompute` is the short way."""
    recompute_method: Literal["uniform", "block"] | None = None
    """With `full`: all layers in chunks, or each stage's first few."""
    recompute_num_layers: PositiveInt | None = None
    """The size of those chunks, or that few."""
    # Not "moe": it reruns a router outside its layer, where the router cannot learn which pack it is in.
    recompute_modules: list[Literal["core_attn", "layernorm", "mlp", "moe_act", "shared_experts"]] | None = None
    """With `selective`. `layernorm` and `moe_act` need `te`."""
    overlap_grad_reduce: bool | None = None
    """Reduce gradients during the backward pass."""
    bucket_size: PositiveInt | None = None
    """Parameters in each of those reductions."""

    @model_validator(mode="after")
    def _each_has_its_parent(self) -> Self:
        for key, parent in _PARENTS.items():
            if getattr(self, key) and not getattr(self, parent):
                raise ValueError(f"model.megatron.{key} has no effect without model.megatron.{parent}")
        return self

    def for_model(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude=set(_DDP_KEYS))

    def for_data_parallel(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, include=set(_DDP_KEYS))

    def needing_transformer_engine(self) -> list[str]:
        keys = [key for key, value in self.for_model().items() if value and key in _TE_KEYS]
        keys += [f"recompute_modules={name}" for name in self.recompute_modules or [] if name in _TE_RECOMPUTE]
        return keys + ["moe_token_dispatcher_type=flex"] * (self.moe_token_dispatcher_type == "flex")
