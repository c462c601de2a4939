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
    """`None` leaves the choice to the trainer."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    fp8: Literal["e4m3", "hybrid"] | None = None
    fp8_recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    first_last_layers_bf16: bool | None = None
    num_layers_at_start_in_bf16: NonNegativeInt | None = None
    num_layers_at_end_in_bf16: NonNegativeInt | None = None
    attention_backend: Literal["auto", "flash", "fused", "unfused"] | None = None
    cp_comm_type: Literal["p2p", "a2a"] | None = None
    # Megatron's third dispatcher, allgather, needs packs of one length on all ranks.
    moe_token_dispatcher_type: Literal["alltoall", "flex"] | None = None
    moe_flex_dispatcher_backend: Literal["deepep", "hybridep"] | None = None
    moe_grouped_gemm: bool | None = None
    moe_permute_fusion: bool | None = None
    moe_shared_expert_overlap: bool | None = None
    bias_activation_fusion: bool | None = None
    gradient_accumulation_fusion: bool | None = None
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] | None = None
    recompute_num_layers: PositiveInt | None = None
    # Not "moe": it reruns a router outside its layer, where the router cannot learn which pack it is in.
    recompute_modules: list[Literal["core_attn", "layernorm", "mlp", "moe_act", "shared_experts"]] | None = None
    overlap_grad_reduce: bool | None = None
    bucket_size: PositiveInt | None = None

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
