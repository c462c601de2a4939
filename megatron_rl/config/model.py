"""The `model` and `parallel` sections."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from megatron_rl.config.fields import AtLeastTwo, Count, OneOrList, Positive, Section, absolute
from megatron_rl.config.megatron_options import MegatronOptions
from moe.lora_targets import LoraTarget


def _resolve_model(source: str) -> str:
    """Make a local path absolute, and leave a hub id or a built-in name as it is."""
    path = absolute(Path(source))
    is_checkpoint = re.fullmatch(r"step_\d{6,}", path.name)  # A branch's config stays the same once it is deleted.
    return str(path) if path.exists() or is_checkpoint else source


ModelSource = Annotated[str, Field(min_length=1), AfterValidator(_resolve_model)]


class UpcycleConfig(Section):
    """Set any of these keys, or `upcycle: {}`, to turn a dense model into an MoE before training.

    See docs/models.md#upcycling.
    """

    experts: AtLeastTwo = 4
    """The number of routed experts in each layer of the upcycled model."""
    top_k: AtLeastTwo = 2
    """The number of routed experts that each token uses in the upcycled model."""
    expert_width: Count | None = None
    """The hidden width of each upcycled expert, which must divide the dense MLP's width. Unset, it is a quarter of that
    width."""


def _require_known_target(target: Any) -> Any:
    if target not in get_args(LoraTarget):
        raise ValueError(
            f"should be one of {', '.join(get_args(LoraTarget))}. Several are written as [attention, mlp]. "
            "To leave out single modules, such as PEFT's k_proj, use model.freeze"
        )
    return target


def _in_usual_order(targets: list[LoraTarget]) -> list[LoraTarget]:
    if not targets:
        raise ValueError("should name at least one target. model.lora=null trains the whole model")
    return [target for target in get_args(LoraTarget) if target in targets]


_LoraTargets = Annotated[
    OneOrList[Annotated[LoraTarget, BeforeValidator(_require_known_target)]], AfterValidator(_in_usual_order)
]


class LoraConfig(Section):
    """Set any of these keys, or `lora: {}`, to train a LoRA adapter and leave the model's own weights as they are.

    See docs/lora.md.
    """

    rank: Count = 16
    """The rank of the adapter's update to each matrix."""
    alpha: Positive = 32.0
    """LoRA's alpha. The adapter's update is scaled by alpha / rank."""
    targets: _LoraTargets = ["attention", "mlp", "experts"]
    """The matrices that get an adapter. `mlp` is the dense MLPs and the shared experts, and `experts` the routed
    ones."""
    path: ModelSource | None = None
    """A PEFT adapter to start from, as a folder or a hub id. It brings its own rank, alpha and targets."""


class ModelConfig(Section):
    """The model to train, and how the trainer computes it. See docs/models.md."""

    path: ModelSource
    """The starting model, which is required: a Hugging Face folder, a hub id, a checkpoint of another run, or
    `builtin:tiny-moe`, which has 1M random parameters. `builtin:tiny-moe-tools` is a smaller one that takes tools."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The commit, tag or branch of a model on the hub. Unset, it is the hub's `main`, which may change."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type that the model computes in. `auto` is bf16 where the hardware has it natively, and otherwise fp32.
    Master weights are always fp32."""
    backend: Literal["auto", "torch", "te"] = "auto"
    """The layers that the trainer uses: Megatron's plain `torch` ones, or Transformer Engine's (`te`). `auto` is `te`
    on a GPU that has it installed."""
    fp32_head: bool = False
    """Keep a bf16 model's output logits in fp32, in both the trainer and the engine."""
    trust_remote_code: bool = False
    """Allow the checkpoint's own tokenizer code to run. Its model code never runs."""
    upcycle: UpcycleConfig | None = None
    lora: LoraConfig | None = None
    freeze: OneOrList[str] = []
    """The tensors to leave untrained, as shell globs over the checkpoint's tensor names, such as `["*embed*",
    "*layers.[0-3].*"]`. With `model.lora`, these tensors get no adapter."""
    megatron: MegatronOptions = MegatronOptions()

    @property
    def source(self) -> str:
        """The model as `open_model` takes it: the path, or `HUB_ID@REVISION`."""
        return f"{self.path}@{self.revision}" if self.revision else self.path

    @property
    def starting_adapter(self) -> str | None:
        """`model.lora.path`, which is None in a config without LoRA too."""
        return self.lora.path if self.lora else None

    @model_validator(mode="after")
    def _only_hub_models_have_revisions(self) -> Self:
        if self.revision and self.path.startswith(("/", ".", "~", "builtin:")):
            raise ValueError(f"model.revision pins a model on the hub, and {self.path} is not one. Set it to null")
        if self.revision and "@" in self.path:
            raise ValueError(f"model.path={self.path} already names a revision. Set model.revision=null")
        return self

    @model_validator(mode="after")
    def _an_adapter_brings_its_targets(self) -> Self:
        if self.freeze and self.starting_adapter:
            raise ValueError("model.freeze has no effect with model.lora.path, whose adapter says what is trained")
        return self


class ParallelConfig(Section):
    """How the trainer splits the model over its ranks.

    Data parallelism takes the ranks that are left. See docs/parallelism.md.
    """

    tp: Count = 1
    """The trainer's tensor-parallel size. Sequence parallelism always comes with it."""
    pp: Count = 1
    """The trainer's pipeline-parallel size."""
    ep: Count = 1
    """The trainer's expert-parallel size."""
    cp: Count = 1
    """The trainer's context-parallel size."""
    etp: Count = 1
    """The trainer's tensor-parallel size inside each expert."""
    vpp: Count = 1
    """The number of interleaved (virtual) pipeline stages on each pipeline rank."""
    stage_layers: list[Count] | None = None
    """The number of layers in each of the `pp` x `vpp` pipeline stages. Unset, the split is even, and the earliest
    stages take the spare layers."""
    distributed_optimizer: bool | Literal["auto"] = "auto"
    """Shard AdamW's state over the data-parallel replicas. `auto` shards it whenever there are replicas."""
    timeout_seconds: Positive = 600.0
    """The deadline of one collective between the trainer's ranks. Time spent generating does not count."""

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.vpp > 1 and self.pp == 1:
            raise ValueError("parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more")
        if self.stage_layers is not None and len(self.stage_layers) != self.pp * self.vpp:
            raise ValueError(f"parallel.stage_layers needs pp x vpp = {self.pp * self.vpp} entries, one per stage")
        return self
