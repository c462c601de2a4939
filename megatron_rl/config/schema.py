"""Every config key, with its type, range and default. docs/configuration.md says what each one does."""

import os
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from megatron_rl.config.megatron_options import MegatronOptions


def _whole_number(value: Any) -> Any:
    """Let `4.096e5` stand for an integer."""
    try:
        number = Decimal(value)
    except (InvalidOperation, TypeError, ValueError):
        return value
    return int(number) if number.is_finite() and abs(number) < 2**63 and number == int(number) else value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _absolute(path: Path) -> Path:
    """The saved config must run from any working directory."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown ~user


def _model_source(source: str) -> str:
    return str(_absolute(Path(source))) if _absolute(Path(source)).exists() else source


def _prompt_source(source: str) -> str:
    return source if source.startswith("builtin:") else str(_absolute(Path(source)))


def _reward_source(name: str) -> str:
    file, _, function = name.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return f"{_absolute(Path(file))}:{function}"
    if name not in ("auto", "math"):
        raise ValueError("should be 'auto', 'math' or FILE.py:FUNCTION")
    return name


def _server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should look like http://HOST:PORT")
    return url.rstrip("/")


def _only(value: Any, lacking: str) -> AfterValidator:
    """For a key of the public interface whose other values have no implementation."""

    def check(given: Any) -> Any:
        if given != value:
            raise ValueError(f"should be {str(value).lower()}: {lacking}")
        return given

    return AfterValidator(check)


Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_whole_number), Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(_absolute)]
Sources = Annotated[list[Annotated[str, AfterValidator(_prompt_source)]], BeforeValidator(_as_list)]
# Slurm's directives have no way to quote a line break or a backslash.
Directive = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]

_SERVER_KEYS = ("placement", "engines", "tp", "ep", "urls", "sync", "offload", "server_args", "timeout_seconds")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _changed(section: Section, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(section, key) != type(section).model_fields[key].default]


class UpcycleConfig(Section):
    experts: Annotated[Count, Field(ge=2)] = 4
    top_k: Annotated[Count, Field(ge=2)] = 2
    expert_width: Count | None = None


class ModelConfig(Section):
    path: Annotated[str, Field(min_length=1), AfterValidator(_model_source)]
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    backend: Literal["auto", "torch", "te"] = "auto"
    trust_remote_code: bool = False
    upcycle: UpcycleConfig | None = None
    freeze: Annotated[list[str], BeforeValidator(_as_list)] = []
    megatron: MegatronOptions = MegatronOptions()


class ParallelConfig(Section):
    tp: Count = 1
    pp: Count = 1
    ep: Count = 1
    cp: Count = 1
    etp: Count = 1
    vpp: Count = 1
    stage_layers: list[Count] | None = None
    distributed_optimizer: bool | Literal["auto"] = "auto"
    timeout_seconds: Positive = 600.0

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.vpp > 1 and self.pp == 1:
            raise ValueError("parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more")
        if self.stage_layers is not None and len(self.stage_layers) != self.pp * self.vpp:
            raise ValueError(f"parallel.stage_layers needs pp x vpp = {self.pp * self.vpp} entries, one per stage")
        return self


class LauncherConfig(Section):
    name: Literal["auto", "torchrun", "ray"] = "auto"
    workers: Count = 1
    address: str | None = None

    @model_validator(mode="after")
    def _address_is_rays(self) -> Self:
        if self.address and self.name != "ray":
            raise ValueError("launcher.address has no effect without launcher.name=ray")
        return self


class ClusterConfig(Section):
    nodes: Count = 1
    gpus_per_node: Natural = 8


class SlurmConfig(Section):
    partition: Directive | None = None
    account: Directive | None = None
    time: Annotated[str, Field(pattern=r"^((\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE)$")] | None = None
    cpus_per_node: Count | None = None
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Directive | None] = {}
    image: str | None = None
    mounts: Annotated[list[Location], BeforeValidator(_as_list)] = []
    python: str | None = None


class DataConfig(Section):
    train: Sources = []
    eval: Sources = []
    prompt_field: str | None = None
    answer_field: str | None = None
    system_prompt: str | None = None
    instruction: str | None = None
    chat_template: bool = True
    max_prompt_tokens: Count | None = None
    shuffle: bool = True


class RolloutConfig(Section):
    engine: Literal["embedded", "sglang", "replay"] = "embedded"
    prompts: Count = 8
    group_size: Count = 8
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    stop_token_ids: list[Natural] | None = None
    max_batch: Count = 256
    replay_path: Location | None = None
    save: bool = False
    placement: Literal["colocated", "disaggregated"] = "colocated"
    engines: Count = 1
    tp: Count = 1
    ep: Count = 1
    urls: Annotated[list[Annotated[str, AfterValidator(_server_url)]], BeforeValidator(_as_list)] = []
    sync: Literal["auto", "group", "ipc", "disk"] = "auto"
    offload: bool | Literal["auto"] = "auto"
    server_args: dict[str, Any] = {}
    timeout_seconds: Positive = 3600.0

    @property
    def starts_servers(self) -> bool:
        return self.engine == "sglang" and not self.urls

    @model_validator(mode="after")
    def _servers_make_sense(self) -> Self:
        if self.engine == "embedded" and (changed := _changed(self, _SERVER_KEYS)):
            raise ValueError(f"rollout.{changed[0]} has no effect without rollout.engine=sglang")
        if self.tp % self.ep:
            raise ValueError(f"rollout.ep={self.ep} divides an engine's ranks, so it must divide rollout.tp={self.tp}")
        if self.urls and (self.server_args or self.engines not in (1, len(self.urls))):
            raise ValueError("rollout.server_args and rollout.engines have no effect on the servers in rollout.urls")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("rollout.urls names a server twice")
        if (self.sync == "ipc" or self.offload is True) and (self.urls or self.placement != "colocated"):
            key = "sync=ipc" if self.sync == "ipc" else "offload=true"
            raise ValueError(f"rollout.{key} needs rollout.placement=colocated, and no rollout.urls")
        return self

    @model_validator(mode="after")
    def _replay_has_its_path(self) -> Self:
        if self.engine == "replay" and self.replay_path is None:
            raise ValueError("rollout.engine=replay needs rollout.replay_path")
        if self.engine != "replay" and self.replay_path is not None:
            raise ValueError("rollout.replay_path has no effect without rollout.engine=replay")
        return self


class RewardConfig(Section):
    name: Annotated[str, AfterValidator(_reward_source)] = "auto"
    truncated: float | None = None


class EvaluationConfig(Section):
    temperature: NonNegative = 0.0
    max_new_tokens: Count | None = None
    max_prompts: Count | None = None


class AlgorithmConfig(Section):
    name: Literal["grpo", "c3po"] = "grpo"
    token_budget: Count | None = None
    updates_per_rollout: Annotated[Count, _only(1, "several updates are not implemented")] = 1
    kl_coef: NonNegative = 0.0
    entropy_coef: NonNegative = 0.0

    @model_validator(mode="after")
    def _c3po_has_a_budget(self) -> Self:
        if self.name == "c3po" and self.token_budget is None:
            raise ValueError("algorithm.name=c3po needs algorithm.token_budget, the response tokens in one update")
        return self


class RouterConfig(Section):
    replay: Annotated[str, _only("none", "route replay is not implemented")] = "none"
    balance_coef: NonNegative = 0.0
    z_coef: NonNegative = 0.0
    freeze: bool = False


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    clip_grad: Positive | None = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8

    @model_validator(mode="after")
    def _adam_keys_need_adam(self) -> Self:
        if self.name != "adamw" and (changed := _changed(self, ("betas", "eps"))):
            raise ValueError(f"optimizer.{changed[0]} has no effect without optimizer.name=adamw")
        return self


class TrainerConfig(Section):
    steps: Natural = 100
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    output_dir: Location = Path("runs/run")
    micro_batch_tokens: Count = 4096
    head_chunk_tokens: Count = 512
    share_prompts: bool | Literal["auto"] = "auto"
    recompute: bool = False
    save_every: Annotated[Natural, _only(0, "checkpoints are not implemented")] = 0
    val_only: Annotated[bool, _only(False, "to evaluate alone, set trainer.steps=0")] = False
    eval_every: Natural = 50
    threads: Count | None = None


class WandbConfig(Section):
    enabled: bool = False
    project: str = "megatron-rl"
    entity: str | None = None
    name: str | None = None
    offline: bool = False
    samples: Natural = 8
    samples_every: Count = 10


class Config(Section):
    model: ModelConfig
    parallel: ParallelConfig = ParallelConfig()
    launcher: LauncherConfig = LauncherConfig()
    cluster: ClusterConfig = ClusterConfig()
    slurm: SlurmConfig = SlurmConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    router: RouterConfig = RouterConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.data.train and self.rollout.engine != "replay":
            raise ValueError("data.train is required: a file of prompts, or a list of files")
        if self.trainer.share_prompts is True and self.parallel.cp > 1:
            raise ValueError("trainer.share_prompts=true does not work with parallel.cp. Leave it at auto")
        if self.parallel.distributed_optimizer is True and self.optimizer.name != "adamw":
            raise ValueError("parallel.distributed_optimizer=true needs optimizer.name=adamw")
        return self
