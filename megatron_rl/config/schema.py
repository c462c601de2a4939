"""The whole config, and the checks that span its sections. The text under a key becomes its line in the manual."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from megatron_rl.config.algorithm import SUPERVISED, AlgorithmConfig, CriticConfig, SftConfig
from megatron_rl.config.cluster import ClusterConfig, LauncherConfig, SlurmConfig
from megatron_rl.config.data import PAIR_KEYS, DataConfig
from megatron_rl.config.environment import VERIFIERS_PREFIX, EnvironmentConfig
from megatron_rl.config.fields import AtLeastTwo, NonNegative, OneOrList, Positive, Section, require_defaults
from megatron_rl.config.model import ModelConfig, ModelSource, ParallelConfig
from megatron_rl.config.presets import Correction, Method
from megatron_rl.config.reward import EvaluationConfig, FunctionSettings, JudgeConfig, RewardConfig, SandboxConfig
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.config.teacher import TeacherConfig
from megatron_rl.config.tracking import ReportConfig, TensorBoardConfig, WandbConfig
from megatron_rl.config.trainer import GuardConfig, OptimizerConfig, RouterConfig, TrainerConfig

NOT_FOR_SFT = {
    "rollout": ("mode", "max_staleness", "pool_size", "replay_path", "save"),
    "router": ("replay", "shift_weighting", "shift_floor"),
}
_CORRECTION_BY_MODE: dict[str, Correction] = {"partial": "icepop", "async": "importance"}


class SelectConfig(Section):
    """Choosing by entropy the checkpoint that RL starts from. See docs/stages.md#choosing-a-checkpoint-by-entropy."""

    candidates: OneOrList[ModelSource] = []
    """The run folders, checkpoints or models to choose from. Unset, they are the checkpoints of the stage before."""
    band: tuple[NonNegative, Positive] = (0.3, 0.5)
    """The lowest and the highest entropy, in nats a token, that the chosen checkpoint should have."""
    responses: AtLeastTwo = 256
    """The number of responses on which each candidate's entropy is measured."""

    @model_validator(mode="after")
    def _band_rises(self) -> Self:
        if self.band[0] > self.band[1]:
            raise ValueError("select.band should be [LOWEST, HIGHEST]")
        return self


class Stage(Section):
    """One stage of a run.

    A stage also takes any config section, whose keys win over the top level's. See docs/stages.md.
    """

    model_config = ConfigDict(extra="allow")
    name: Annotated[str, Field(pattern=r"^[A-Za-z][\w-]{0,63}$")]
    """The stage's name, in its folder's name and in overrides. Unnamed stages are `stage1`, `stage2` and so on."""
    carry_optimizer: bool = False
    """Start this stage with the optimizer state of the stage before, instead of a fresh optimizer."""
    carry_reference: bool = False
    """Keep the KL reference model of the stage before, instead of taking this stage's starting model."""

    @property
    def overrides(self) -> dict[str, Any]:
        """The config sections that the stage sets for itself."""
        return self.model_extra or {}

    @property
    def selects(self) -> bool:
        """Whether the stage chooses a checkpoint instead of training."""
        return "select" in self.overrides


class Config(Section):
    """All the settings of a run."""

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
    teacher: OneOrList[TeacherConfig] = []
    environment: EnvironmentConfig = EnvironmentConfig()
    router: RouterConfig = RouterConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    guard: GuardConfig = GuardConfig()
    report: ReportConfig = ReportConfig()
    tensorboard: TensorBoardConfig = TensorBoardConfig()
    wandb: WandbConfig = WandbConfig()
    stages: list[Stage] = []

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.name in SUPERVISED

    @property
    def named_graders(self) -> list[str]:
        """Every grader that the config names, for training or for evaluation. A data row may name another."""
        names = [*self.reward.names, *(rule.name for rule in self.reward.by_source), self.evaluation.reward]
        names += [source.reward for source in (*self.data.train, *self.data.eval)]
        return list(filter(None, names))

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with these keys of one section replaced. The values are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    @property
    def method(self) -> Method:
        """The algorithm's resolved choices."""
        return self.algorithm.method(self._default_correction)

    @property
    def _default_correction(self) -> Correction:
        """Tokens that are stale, or that quantised weights sampled, come from another policy than the trainer's."""
        if self.is_supervised or self._has_exact_loss:
            return "none"
        if self.rollout.staleness_bound:
            return _CORRECTION_BY_MODE[self.rollout.mode]
        return "tis" if self.rollout.quantization else "none"

    @property
    def _has_exact_loss(self) -> bool:
        """Whether the loss sums over the vocabulary, and so does not depend on which policy drew a token."""
        return self.algorithm.name == "distill" and not any(each.url for each in self.teacher)

    @property
    def needs_sampling_mask(self) -> bool:
        """Whether top-k or top-p cuts the distribution that is sampled, and the loss depends on that distribution."""
        truncates = self.rollout.top_p < 1 or self.rollout.top_k is not None
        return truncates and not (self.is_supervised or self._has_exact_loss)

    @property
    def trained_group_size(self) -> int:
        return self.reward.majority_keep or self.rollout.group_size

    @model_validator(mode="before")
    @classmethod
    def _verifiers_brings_its_tasks(cls, tree: Any) -> Any:
        match tree:
            case {"environment": {"name": str(name)}} if name.startswith(VERIFIERS_PREFIX) and not tree.get("stages"):
                data = tree.get("data", {})
                if isinstance(data, dict) and not data.get("train"):
                    return tree | {"data": data | {"train": name}}
        return tree

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        """Check the rules that span sections. With stages, each stage's config is checked instead of the top level."""
        if not self.stages:
            self._rewards_fit_the_rollout()
            self._algorithm_fits_the_rollout()
            self._sft_has_its_keys()
            self._teachers_fit()
            self._sections_agree()
            self._data_fits_verifiers()
        return self

    def _data_fits_verifiers(self) -> None:
        if not self.environment.verifiers_id:
            return
        reason = "on a verifiers environment, which prompts the model itself"
        require_defaults(self.data, "data", ["system_prompt", "drop_system", "instruction"], reason)
        for source in (*self.data.train, *self.data.eval):
            if source.instruction:
                raise ValueError(f"{source.path}: instruction has no effect {reason}")
            source.share_taskset_with(self.environment)

    def _sft_has_its_keys(self) -> None:
        if not self.algorithm.trains_on_pairs:
            require_defaults(self.data, "data", PAIR_KEYS, "without algorithm.name=dpo")
        if not self.is_supervised:
            require_defaults(self.sft, "sft", SftConfig.model_fields, "without algorithm.name=sft or dpo")
            return
        algorithm = f"algorithm.name={self.algorithm.name}"
        for section, names in NOT_FOR_SFT.items():
            require_defaults(getattr(self, section), section, names, f"with {algorithm}")
        for source in self.data.train:
            if source.is_endless:
                raise ValueError(f"{source.path} has no responses for {algorithm} to learn from")
            if source.prefill:
                raise ValueError(f"data.train.prefill has no effect with {algorithm}")
            if source.response_field and self.algorithm.trains_on_pairs:
                raise ValueError(f"data.train.response_field has no effect with {algorithm}. Set its chosen_field")

    def _teachers_fit(self) -> None:
        algorithm = self.algorithm
        if self.teacher and not algorithm.needs_teacher:
            raise ValueError("teacher has no effect without algorithm.name=distill or algorithm.distill_coef")
        if algorithm.needs_teacher and not self.teacher:
            raise ValueError("distillation needs teacher.path, the model to learn from, or teacher.url")
        if any(each.match == "*" for each in self.teacher[:-1]):
            raise ValueError("a row gets the first teacher that matches it, so all but the last one need teacher.match")
        if self._has_exact_loss:
            require_defaults(algorithm, "algorithm", ["correction"], "on the exact KL of algorithm.name=distill")
        if algorithm.name == "distill":
            require_defaults(self.router, "router", ["shift_weighting"], "with algorithm.name=distill")
        for url in filter(None, (each.url for each in self.teacher)):
            self._served_teacher_fits(url)

    def _served_teacher_fits(self, url: str) -> None:
        if url in self.rollout.urls:
            raise ValueError(f"{url} is in rollout.urls, so the policy's weights would replace the teacher's there")
        if self.is_supervised:
            raise ValueError(
                f"teacher.url scores tokens that the policy has sampled, and algorithm.name={self.algorithm.name} "
                "samples none. Give teacher.path alone"
            )
        if self.rollout.temperature != 1:
            raise ValueError(
                "a server scores tokens at a temperature of 1, so teacher.url needs rollout.temperature=1. "
                "With teacher.path alone, any temperature works"
            )

    def _rewards_fit_the_rollout(self) -> None:
        reward = self.reward
        rollout = self.rollout
        if self.trained_group_size > rollout.group_size:
            raise ValueError(f"reward.majority_keep is more than rollout.group_size={rollout.group_size}")
        if reward.overlong_buffer and not (self.method.overlong or "overlong" in reward.names):
            raise ValueError("reward.overlong_buffer has no effect without overlong in reward.plus, or DAPO")
        if not any(":" in name for name in self.named_graders):
            require_defaults(reward, "reward", FunctionSettings._fields, "without a reward function of your own")
        if "environment" in reward.names and not self.environment.gives_rewards:
            raise ValueError("the environment reward needs environment.name or environment.agent")
        if "model" not in self.named_graders:
            keys = type(reward.model).model_fields
            require_defaults(reward.model, "reward.model", keys, "without model in reward.name or reward.plus")
        elif not (reward.model.path or reward.model.url):
            raise ValueError("the model reward needs reward.model.path or reward.model.url")
        is_endless = any(source.is_endless for source in self.data.train)
        if "rlpr" in reward.names and (self.environment.is_multi_turn or is_endless):
            raise ValueError("the rlpr reward needs a fixed set of prompts: no environment, and no endless source")
        if (reward.overlong_buffer or 0) > rollout.max_new_tokens:
            raise ValueError(f"reward.overlong_buffer is more than rollout.max_new_tokens={rollout.max_new_tokens}")
        if any((source.samples or 1) > 1 for source in self.data.eval) and not self.evaluation.temperature:
            raise ValueError("data.eval.samples has no effect while evaluation.temperature is 0")

    def _algorithm_fits_the_rollout(self) -> None:
        algorithm = self.algorithm
        rollout = self.rollout
        method = self.method
        if method.correction == "none":
            require_defaults(
                algorithm, "algorithm", ["correction_low", "correction_high"], "without algorithm.correction"
            )
        if method.advantage != "gae":
            require_defaults(self.critic, "critic", CriticConfig.model_fields, "without algorithm.name=ppo")
        if rollout.engine == "replay":
            return
        responses = rollout.prompts * self.trained_group_size
        if not algorithm.token_budget and responses < algorithm.mini_batches:
            raise ValueError(
                f"algorithm.updates_per_rollout asks for {algorithm.mini_batches} mini-batches, but a step has only "
                f"{responses} responses. Raise rollout.prompts, or reuse them with algorithm.epochs"
            )
        if method.objective == "mpo" and (self.trained_group_size < 2 or algorithm.mini_batches > rollout.prompts):
            raise ValueError(
                "mpo pairs a group's responses within a mini-batch. It needs rollout.group_size of 2 or more, and no "
                "more mini-batches than rollout.prompts"
            )
        if method.filter in ("tied", "outcome", "accuracy", "std") and rollout.group_size == 1:
            raise ValueError(f"algorithm.filter={method.filter} would drop every group of rollout.group_size=1")

    def _sections_agree(self) -> None:
        if self.trainer.val_only and not self.data.eval:
            raise ValueError("data.eval is required to evaluate: a file of prompts, or a list of files")
        if not self.data.train and self.rollout.engine != "replay" and not self.trainer.val_only:
            raise ValueError("data.train is required: a file of prompts, or a list of files")
        if self.parallel.distributed_optimizer is True and self.optimizer.name != "adamw":
            raise ValueError("parallel.distributed_optimizer=true needs optimizer.name=adamw")
        if self.rollout.quantization == "bf16" and self.model.dtype == "bfloat16":
            raise ValueError("rollout.quantization=bf16 has no effect with model.dtype=bfloat16")


def config_tree(config: Config) -> dict[str, Any]:
    """The config as plain values, which validate back into an equal config."""
    tree = config.model_dump(mode="json")
    tree["model"]["megatron"] = config.model.megatron.model_dump(exclude_none=True)
    if len(config.teacher) == 1:  # As a section, its keys can be overridden one by one.
        [tree["teacher"]] = tree["teacher"]
    return tree
