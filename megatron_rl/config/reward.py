"""The sections about grading: `reward`, `environment`, `sandbox`, `judge` and `evaluation`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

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
    code_reference,
    typed,
)

VERIFIERS = ("math", "choice", "numeric", "code", "judge", "gym", "environment")
"""These say whether a response is right."""
SELF_REWARDS = ("rlpr", "majority")
"""These come from the model itself, so evaluation cannot use them."""
SHAPING = ("format", "repetition", "length", "overlong", "cosine_length")

Verifier = Annotated[str, code_reference("auto", *VERIFIERS)]
RewardName = Annotated[str, code_reference("auto", *VERIFIERS, *SELF_REWARDS, *SHAPING)]


def _checkpoint(name: str) -> str:
    return name if name in ("latest", "best", "none") else str(absolute(Path(name)))


class RewardPart(Section):
    name: RewardName
    weight: float = 1.0
    schedule: tuple[Count, Natural] | None = None

    def applies_in(self, step: int) -> bool:
        """The schedule has steps on, and then steps off."""
        return self.schedule is None or (step - 1) % sum(self.schedule) < self.schedule[0]

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class SourceRule(Section):
    match: str
    name: Verifier


class RlprConfig(Section):
    debias: bool = True
    format_coef: Annotated[float, Field(ge=-1, le=1)] = 0.1
    repetition_penalty: bool = True

    @model_validator(mode="after")
    def _format_coef_is_a_share(self) -> Self:
        if -1 < self.format_coef < 0:
            raise ValueError("reward.rlpr.format_coef should be a share from 0 to 1, or -1 to punish a bad format")
        return self


class RewardConfig(Section):
    name: RewardName = "auto"
    weight: float = 1.0
    plus: Annotated[list[RewardPart], BeforeValidator(as_list)] = []
    by_source: Annotated[list[SourceRule], BeforeValidator(as_list)] = []
    truncated: float | None = None
    tolerance: NonNegative = 0.01
    think_tags: bool = True
    overlong_buffer: Count | None = None
    majority_keep: Count | None = None
    rlpr: RlprConfig = RlprConfig()
    workers: Count | None = None
    timeout_seconds: Positive = 60.0
    max_failures: Annotated[float, Field(ge=0, le=1)] = 0.05

    @property
    def names(self) -> list[str]:
        return [self.name, *(part.name for part in self.plus)]

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        for key, owners in {
            "majority_keep": ["majority"],
            "rlpr": ["rlpr"],
            "think_tags": ["format", "rlpr"],
        }.items():
            if changed(self, [key]) and not set(owners) & set(self.names):
                raise ValueError(f"reward.{key} has no effect without {' or '.join(owners)} in reward.name or plus")
        if len(set(self.names)) < len(self.names):
            raise ValueError("reward.name and reward.plus name a reward twice")
        return self


class EnvironmentConfig(Section):
    name: Annotated[str, code_reference("python")] | None = None
    max_turns: Count = 8
    max_observation_tokens: Count = 1024

    @model_validator(mode="after")
    def _keys_need_a_name(self) -> Self:
        if not self.name and (keys := changed(self, ["max_turns", "max_observation_tokens"])):
            raise ValueError(f"environment.{keys[0]} has no effect without environment.name")
        return self


class SandboxConfig(Section):
    command: Annotated[list[str], BeforeValidator(as_list)] = []
    unsafe: bool = False
    python: str | None = None
    compiler: str = "g++"
    mounts: Annotated[list[Location], BeforeValidator(as_list)] = []
    seconds: Positive = 5.0
    memory_mb: Annotated[Count, Field(ge=64)] = 1024
    output_mb: Count = 16

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.command and self.unsafe:
            raise ValueError("sandbox.unsafe has no effect with sandbox.command")
        if self.mounts and (self.command or self.unsafe):
            raise ValueError("sandbox.mounts is for bubblewrap, so it has no effect with sandbox.command or unsafe")
        return self


class JudgeConfig(Section):
    url: Url | None = None
    model: str | None = None
    instruction: str | None = None
    temperature: NonNegative = 0.0
    max_tokens: Count = 1024
    extra_body: Annotated[dict[str, Any], BeforeValidator(typed)] = {}
    concurrency: Count = 32
    requests_per_minute: Positive | None = None
    retries: Natural = 4
    timeout_seconds: Positive = 300.0


class EvaluationConfig(Section):
    temperature: NonNegative = 0.0
    top_p: Share = 1.0
    top_k: TopK | None = None
    max_new_tokens: Count | None = None
    max_prompts: Count | None = None
    samples: Count | None = None
    reward: Verifier | None = None
    judge: bool = False
    save: bool = True
    checkpoint: Annotated[Literal["latest", "best", "none"] | str, AfterValidator(_checkpoint)] = "latest"

    @model_validator(mode="after")
    def _sampling_keys_need_sampling(self) -> Self:
        keys = changed(self, ["top_p", "top_k"]) + ["samples"] * ((self.samples or 1) > 1)
        if keys and not self.temperature:
            raise ValueError(f"evaluation.{keys[0]} has no effect while evaluation.temperature is 0")
        return self
