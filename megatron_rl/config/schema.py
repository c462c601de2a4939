"""Every config key, with its type, range and default. docs/configuration.md says what each one does."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from megatron_rl.config.algorithm import AlgorithmConfig, Correction, CriticConfig, Method, SftConfig
from megatron_rl.config.data import DataConfig
from megatron_rl.config.fields import (
    Count,
    Location,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    TopK,
    Url,
    absolute,
    as_list,
    changed,
)
from megatron_rl.config.megatron_options import MegatronOptions
from megatron_rl.config.reward import EnvironmentConfig, EvaluationConfig, JudgeConfig, RewardConfig, SandboxConfig


def _model_source(source: str) -> str:
    return str(absolute(Path(source))) if absolute(Path(source)).exists() else source


Beta = Annotated[float, Field(ge=0, lt=1)]
Figure = Literal["grad_norm", "mismatch", "entropy", "length", "imbalance", "dead_experts", "disagreement"]
# Slurm's directives have no way to quote a line break or a backslash.
Directive = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]

SERVER_KEYS = (
    *("placement", "engines", "tp", "ep", "urls", "sync", "offload", "server_args"),
    *("timeout_seconds", "hang_seconds", "max_restarts"),
)
NOT_FOR_SFT = {
    "rollout": ("mode", "max_staleness", "pool_size", "replay_path", "save"),
    "router": ("replay", "shift_weighting", "shift_floor"),
}
_FOR_STALE_TOKENS: dict[str, Correction] = {"partial": "icepop", "async": "importance"}


class UpcycleConfig(Section):
    experts: Annotated[Count, Field(ge=2)] = 4
    top_k: Annotated[Count, Field(ge=2)] = 2
    expert_width: Count | None = None


class ModelConfig(Section):
    path: Annotated[str, Field(min_length=1), AfterValidator(_model_source)]
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    backend: Literal["auto", "torch", "te"] = "auto"
    fp32_head: bool = False
    trust_remote_code: bool = False
    upcycle: UpcycleConfig | None = None
    freeze: Annotated[list[str], BeforeValidator(as_list)] = []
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
    max_restarts: Natural = 3

    @model_validator(mode="after")
    def _keys_are_rays(self) -> Self:
        if self.name != "ray" and (keys := changed(self, ["address", "max_restarts"])):
            raise ValueError(f"launcher.{keys[0]} has no effect without launcher.name=ray")
        return self


class ClusterConfig(Section):
    nodes: Count = 1
    gpus_per_node: Natural = 8


class SlurmConfig(Section):
    partition: Directive | None = None
    account: Directive | None = None
    time: Annotated[str, Field(pattern=r"^((\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE)$")] | None = None
    save_seconds: Annotated[Count, Field(le=65535)] = 600
    cpus_per_node: Count | None = None
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Directive | None] = {}
    image: str | None = None
    mounts: Annotated[list[Location], BeforeValidator(as_list)] = []
    python: str | None = None


class RolloutConfig(Section):
    engine: Literal["embedded", "sglang", "replay"] = "embedded"
    prompts: Count = 8
    group_size: Count = 8
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    top_p: Share = 1.0
    top_k: TopK | None = None
    mode: Literal["sync", "partial", "async"] = "sync"
    max_staleness: Natural = 4
    pool_size: Count | None = None
    stop_token_ids: list[Natural] | None = None
    max_batch: Count = 256
    replay_path: Location | None = None
    save: bool = False
    placement: Literal["colocated", "disaggregated"] = "colocated"
    engines: Count = 1
    tp: Count = 1
    ep: Count = 1
    urls: Annotated[list[Url], BeforeValidator(as_list)] = []
    sync: Literal["auto", "group", "ipc", "disk"] = "auto"
    offload: bool | Literal["auto"] = "auto"
    server_args: dict[str, Any] = {}
    timeout_seconds: Positive = 3600.0
    hang_seconds: Positive = 120.0
    max_restarts: Natural = 3

    @property
    def starts_servers(self) -> bool:
        return self.engine == "sglang" and not self.urls

    @property
    def staleness_bound(self) -> int:
        return 0 if self.mode == "sync" else self.max_staleness

    @property
    def runs_ahead(self) -> bool:
        return self.mode == "async" and self.max_staleness > 0

    def server_setting(self, name: str) -> Any:
        return {key.lstrip("-").replace("-", "_"): value for key, value in self.server_args.items()}.get(name)

    @model_validator(mode="after")
    def _mode_has_its_keys(self) -> Self:
        if self.mode == "sync" and self.max_staleness and changed(self, ["max_staleness"]):
            raise ValueError("rollout.max_staleness has no effect without rollout.mode=partial or async")
        if self.pool_size and self.mode != "partial":
            raise ValueError("rollout.pool_size has no effect without rollout.mode=partial")
        if self.pool_size and self.pool_size < self.group_size:
            raise ValueError(f"rollout.pool_size={self.pool_size} has no room for one group of {self.group_size}")
        if self.runs_ahead and self.offload is True:
            raise ValueError("rollout.mode=async generates during training, so it cannot have rollout.offload=true")
        return self

    @model_validator(mode="after")
    def _servers_make_sense(self) -> Self:
        if self.engine == "embedded" and (keys := changed(self, SERVER_KEYS)):
            raise ValueError(f"rollout.{keys[0]} has no effect without rollout.engine=sglang")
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


class RouterConfig(Section):
    replay: Literal["none", "trainer", "rollout"] = "none"
    balance_coef: NonNegative = 0.0
    z_coef: NonNegative = 0.0
    freeze: bool = False
    bias_update_rate: NonNegative = 0.0
    fp32: bool = True
    shift_weighting: bool = False
    shift_floor: Share = 0.8
    compare_with_engine: bool = True

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if changed(self, ["shift_floor"]) and not self.shift_weighting:
            raise ValueError("router.shift_floor has no effect without router.shift_weighting")
        if self.bias_update_rate and self.freeze:
            raise ValueError("router.bias_update_rate has no effect with router.freeze, which holds the bias too")
        if self.replay == "rollout" and not self.compare_with_engine:
            raise ValueError("router.compare_with_engine=false has no effect with router.replay=rollout")
        return self


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: NonNegative = 1e-6
    lr_responses: Count | None = None
    warmup_updates: Natural = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    decay_updates: Count | None = None
    final_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    weight_decay: NonNegative = 0.0
    clip_grad: Positive | None = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8

    @model_validator(mode="after")
    def _adam_keys_need_adam(self) -> Self:
        if self.name != "adamw" and (keys := changed(self, ("betas", "eps"))):
            raise ValueError(f"optimizer.{keys[0]} has no effect without optimizer.name=adamw")
        if self.decay == "none" and (keys := changed(self, ("decay_updates", "final_share"))):
            raise ValueError(f"optimizer.{keys[0]} has no effect without optimizer.decay")
        return self


class TrainerConfig(Section):
    steps: Natural = 100
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    output_dir: Location = Path("runs/run")
    micro_batch_tokens: Count = 4096
    head_chunk_tokens: Count = 512
    share_prompts: bool | Literal["auto"] = "auto"
    recompute: bool = False
    save_every: Natural = 50
    save_minutes: Positive | None = None
    keep_checkpoints: Count = 2
    keep_best: bool = True
    timeout_seconds: Positive = 7200.0
    val_only: bool = False
    eval_every: Natural = 50
    threads: Count | None = None
    peak_teraflops: Positive | None = None
    profile_steps: Annotated[list[Count], BeforeValidator(as_list)] = []
    profile_ranks: Annotated[list[Natural], BeforeValidator(as_list)] = [0]


class GuardConfig(Section):
    action: Literal["warn", "skip", "rollback"] = "warn"
    watch: Annotated[list[Figure], BeforeValidator(as_list)] = list(get_args(Figure))
    window: Count = 50
    min_history: Annotated[Count, Field(ge=2)] = 8
    tolerance: Positive = 1.0
    max_actions: Count = 3

    @model_validator(mode="after")
    def _history_fits(self) -> Self:
        if self.min_history > self.window:
            raise ValueError(f"guard.min_history={self.min_history} can never be met in guard.window={self.window}")
        if self.action == "warn" and changed(self, ["max_actions"]):
            raise ValueError("guard.max_actions has no effect without guard.action=skip or rollback")
        return self


class WandbConfig(Section):
    enabled: bool = False
    project: str = "megatron-rl"
    entity: str | None = None
    name: str | None = None
    offline: bool = False
    samples: Natural = 8
    samples_every: Count = 10


class SelectConfig(Section):
    candidates: Annotated[list[Annotated[str, AfterValidator(_model_source)]], BeforeValidator(as_list)] = []
    band: tuple[NonNegative, Positive] = (0.3, 0.5)
    responses: Annotated[Count, Field(ge=2)] = 256

    @model_validator(mode="after")
    def _band_rises(self) -> Self:
        if self.band[0] > self.band[1]:
            raise ValueError("select.band should be [LOWEST, HIGHEST]")
        return self


class Stage(Section):
    """Its other keys are the sections that it overrides."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[str, Field(pattern=r"^[A-Za-z][\w-]{0,63}$")]
    carry_optimizer: bool = False
    carry_reference: bool = False

    @property
    def overrides(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def selects(self) -> bool:
        return "select" in self.overrides


class Config(Section):
    model: ModelConfig
    parallel: ParallelConfig = ParallelConfig()
    launcher: LauncherConfig = LauncherConfig()
    cluster: ClusterConfig = ClusterConfig()
    slurm: SlurmConfig = SlurmConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    sandbox: SandboxConfig = SandboxConfig()
    judge: JudgeConfig = JudgeConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    sft: SftConfig = SftConfig()
    select: SelectConfig = SelectConfig()
    critic: CriticConfig = CriticConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    router: RouterConfig = RouterConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    guard: GuardConfig = GuardConfig()
    wandb: WandbConfig = WandbConfig()
    stages: list[Stage] = []

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.name == "sft"

    def with_steps(self, steps: int) -> Self:
        return self.model_copy(update={"trainer": self.trainer.model_copy(update={"steps": steps})})

    @property
    def method(self) -> Method:
        return self.algorithm.method(_FOR_STALE_TOKENS[self.rollout.mode] if self.rollout.staleness_bound else "none")

    @property
    def trained_group_size(self) -> int:
        return self.reward.majority_keep or self.rollout.group_size

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """With stages, this holds only what they share, and each is checked by itself."""
        if not self.stages:
            self._rewards_fit_the_rollout()
            self._algorithm_fits_the_rollout()
            self._sft_has_its_keys()
            self._sections_agree()
        return self

    def _sft_has_its_keys(self) -> None:
        if not self.is_supervised:
            if keys := changed(self.sft, SftConfig.model_fields):
                raise ValueError(f"sft.{keys[0]} has no effect without algorithm.name=sft")
            return
        for section, names in NOT_FOR_SFT.items():
            if keys := changed(getattr(self, section), names):
                raise ValueError(f"{section}.{keys[0]} has no effect with algorithm.name=sft")
        for source in (source for source in self.data.train if source.is_endless):
            raise ValueError(f"{source.path} has no responses for algorithm.name=sft to learn from")

    def _rewards_fit_the_rollout(self) -> None:
        reward, rollout = self.reward, self.rollout
        if self.trained_group_size > rollout.group_size:
            raise ValueError(f"reward.majority_keep is more than rollout.group_size={rollout.group_size}")
        if reward.overlong_buffer and not (self.method.overlong or "overlong" in reward.names):
            raise ValueError("reward.overlong_buffer has no effect without overlong in reward.plus, or DAPO")
        if "environment" in reward.names and not self.environment.name:
            raise ValueError("the environment reward needs environment.name")
        if "rlpr" in reward.names and (self.environment.name or any(source.is_endless for source in self.data.train)):
            raise ValueError("the rlpr reward needs a fixed set of prompts: no environment, and no endless source")
        if (reward.overlong_buffer or 0) > rollout.max_new_tokens:
            raise ValueError(f"reward.overlong_buffer is more than rollout.max_new_tokens={rollout.max_new_tokens}")
        if any((source.samples or 1) > 1 for source in self.data.eval) and not self.evaluation.temperature:
            raise ValueError("data.eval.samples has no effect while evaluation.temperature is 0")

    def _algorithm_fits_the_rollout(self) -> None:
        algorithm, rollout, method = self.algorithm, self.rollout, self.method
        if method.correction == "none" and (keys := changed(algorithm, ["correction_low", "correction_high"])):
            raise ValueError(f"algorithm.{keys[0]} has no effect without algorithm.correction")
        if method.advantage != "gae" and (keys := changed(self.critic, CriticConfig.model_fields)):
            raise ValueError(f"critic.{keys[0]} has no effect without algorithm.name=ppo")
        if rollout.engine == "replay":
            return
        if (
            not algorithm.token_budget
            and (responses := rollout.prompts * self.trained_group_size) < algorithm.mini_batches
        ):
            raise ValueError(
                f"algorithm.updates_per_rollout asks for {algorithm.mini_batches} mini-batches, but a step has only "
                f"{responses} responses. Raise rollout.prompts, or reuse them with algorithm.epochs"
            )
        if method.objective == "mpo" and (self.trained_group_size < 2 or algorithm.mini_batches > rollout.prompts):
            raise ValueError(
                "mpo pairs a group's responses within a mini-batch. It needs rollout.group_size of 2 or more, and no "
                "more mini-batches than rollout.prompts"
            )
        if method.filter in ("tied", "outcome", "std") and rollout.group_size == 1:
            raise ValueError(f"algorithm.filter={method.filter} would drop every group of rollout.group_size=1")

    def _sections_agree(self) -> None:
        if self.trainer.val_only and not self.data.eval:
            raise ValueError("data.eval is required to evaluate: a file of prompts, or a list of files")
        if not self.data.train and self.rollout.engine != "replay" and not self.trainer.val_only:
            raise ValueError("data.train is required: a file of prompts, or a list of files")
        if self.trainer.share_prompts is True and self.parallel.cp > 1:
            raise ValueError("trainer.share_prompts=true does not work with parallel.cp. Leave it at auto")
        if self.parallel.distributed_optimizer is True and self.optimizer.name != "adamw":
            raise ValueError("parallel.distributed_optimizer=true needs optimizer.name=adamw")


def config_tree(config: Config) -> dict[str, Any]:
    """Plain values that validate back into an equal config."""
    tree = config.model_dump(mode="json")
    tree["model"]["megatron"] = config.model.megatron.model_dump(exclude_none=True)
    return tree
