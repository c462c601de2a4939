"""The `model` and `parallel` sections."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Positive,
    Section,
    absolute,
    as_list,
)
from megatron_rl.config.megatron_options import MegatronOptions


def _model_source(source: str) -> str:
    return str(absolute(Path(source))) if absolute(Path(source)).exists() else source


ModelSource = Annotated[str, Field(min_length=1), AfterValidator(_model_source)]


class UpcycleConfig(Section):
    """Any of these keys, or `upcycle: {}`, turns a dense model into an MoE first."""

    experts: Annotated[Count, Field(ge=2)] = 4
    """Routed experts in each layer."""
    top_k: Annotated[Count, Field(ge=2)] = 2
    """Experts that each token uses."""
    expert_width: Count | None = None
    """It must divide the MLP's width. Unset, it is a quarter of that."""


class ModelConfig(Section):
    """See docs/models.md."""

    path: ModelSource
    """Required. A Hugging Face folder, a hub id, or `builtin:tiny-moe`, which has 1M random parameters."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bf16 where the hardware has it natively. Master weights are fp32."""
    backend: Literal["auto", "torch", "te"] = "auto"
    """`te` is Transformer Engine. `auto` is `te` on a GPU that has it installed."""
    fp32_head: bool = False
    """Keep a bf16 model's logits in fp32, in the trainer and the engine."""
    trust_remote_code: bool = False
    """Allow the checkpoint's own tokenizer code. Its model code never runs."""
    upcycle: UpcycleConfig | None = None
    freeze: Annotated[list[str], BeforeValidator(as_list)] = []
    """Shell globs over the checkpoint's tensor names, such as `["*embed*", "*layers.[0-3].*"]`."""
    megatron: MegatronOptions = MegatronOptions()


class ParallelConfig(Section):
    """Data parallelism takes the ranks that these leave. See docs/parallelism.md."""

    tp: Count = 1
    """Tensor parallelism, always with sequence parallelism."""
    pp: Count = 1
    """Pipeline ranks."""
    ep: Count = 1
    """Expert parallelism."""
    cp: Count = 1
    """Context parallelism."""
    etp: Count = 1
    """Tensor parallelism inside each expert."""
    vpp: Count = 1
    """Interleaved stages on each pipeline rank."""
    stage_layers: list[Count] | None = None
    """Layers in each of the `pp` x `vpp` stages. Unset, the earliest stages take spare layers."""
    distributed_optimizer: bool | Literal["auto"] = "auto"
    """Shard AdamW's state. `auto` does when there are replicas."""
    timeout_seconds: Positive = 600.0
    """The deadline of a collective. Generation does not count against it."""

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.vpp > 1 and self.pp == 1:
            raise ValueError("parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more")
        if self.stage_layers is not None and len(self.stage_layers) != self.pp * self.vpp:
            raise ValueError(f"parallel.stage_layers needs pp x vpp = {self.pp * self.vpp} entries, one per stage")
        return self
