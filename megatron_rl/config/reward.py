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
    RankBatch,
    Section,
    ShortSection,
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


class RewardPart(ShortSection):
    """A part is its name alone, or a mapping of these keys."""

    short_form = "name"
    name: RewardName
    """The reward to add."""
    weight: float = 1.0
    """Of this part."""
    schedule: tuple[Count, Natural] | None = None
    """`[25, 125]` applies it for 25 steps, and then not for 125."""

    def applies_in(self, step: int) -> bool:
        """The schedule has steps on, and then steps off."""
        return self.schedule is None or (step - 1) % sum(self.schedule) < self.schedule[0]


class SourceRule(Section):
    """The first rule that matches a row decides."""

    match: str
    """A shell glob."""
    name: Verifier
    """The grader."""


class RlprConfig(Section):
    """For the `rlpr` reward."""

    debias: bool = True
    """Subtract the reference's probability without reasoning."""
    format_coef: Annotated[float, Field(ge=-1, le=1)] = 0.1
    """The format's share. -1 gives a bad format -1, and a good one the gain alone."""
    repetition_penalty: bool = True
    """Penalise responses that repeat themselves."""

    @model_validator(mode="after")
    def _format_coef_is_a_share(self) -> Self:
        if -1 < self.format_coef < 0:
            raise ValueError("reward.rlpr.format_coef should be a share from 0 to 1, or -1 to punish a bad format")
        return self


class RewardConfig(Section):
    """See docs/rewards.md."""

    name: RewardName = "auto"
    """The main reward. `auto` lets each row choose."""
    weight: float = 1.0
    """Of that reward."""
    plus: Annotated[list[RewardPart], BeforeValidator(as_list)] = []
    """More rewards to add."""
    by_source: Annotated[list[SourceRule], BeforeValidator(as_list)] = []
    """Rules that choose a grader by a row's `data_source`."""
    truncated: float | None = None
    """A fixed reward for responses that reach the length limit."""
    tolerance: NonNegative = 0.01
    """Of `numeric`, relative to the reference."""
    think_tags: bool = True
    """`false` makes `format` and `rlpr` ask for the answer tags only."""
    overlong_buffer: Count | None = None
    """Where `overlong` starts, in tokens before the limit. Unset, a fifth of the limit."""
    majority_keep: Count | None = None
    """With `majority`, the whole group votes and this many train."""
    rlpr: RlprConfig = RlprConfig()
    workers: Count | None = None
    """Grader processes on a node. Unset, its cores, up to 32."""
    timeout_seconds: Positive = 60.0
    """For one response. Code gets its tests' time on top."""
    max_failures: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of grader failures that stops the run. 0 stops at the first."""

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
    """See docs/environments.md."""

    name: Annotated[str, code_reference("python")] | None = None
    """Makes each response an episode of several turns."""
    max_turns: Count = 8
    """Of an episode."""
    max_observation_tokens: Count = 1024
    """A longer observation is cut."""

    @model_validator(mode="after")
    def _keys_need_a_name(self) -> Self:
        if not self.name and (keys := changed(self, ["max_turns", "max_observation_tokens"])):
            raise ValueError(f"environment.{keys[0]} has no effect without environment.name")
        return self


class SandboxConfig(Section):
    """For a model's programs. Limits hold for one test's input, or for all of a row's calls or assertions."""

    command: Annotated[list[str], BeforeValidator(as_list)] = []
    """A wrapper in place of bubblewrap, as a list of words."""
    unsafe: bool = False
    """Run programs with no sandbox."""
    python: str | None = None
    """The interpreter inside. Unset, it is this one, or `python3` with a wrapper."""
    compiler: str = "g++"
    """For C++, inside the sandbox."""
    mounts: Annotated[list[Location], BeforeValidator(as_list)] = []
    """More paths that bubblewrap shows, read-only."""
    seconds: Positive = 5.0
    """Processor time."""
    memory_mb: Annotated[Count, Field(ge=64)] = 1024
    """Address space."""
    output_mb: Count = 16
    """What a program may print."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.command and self.unsafe:
            raise ValueError("sandbox.unsafe has no effect with sandbox.command")
        if self.mounts and (self.command or self.unsafe):
            raise ValueError("sandbox.mounts is for bubblewrap, so it has no effect with sandbox.command or unsafe")
        return self


class JudgeConfig(Section):
    """A model that grades, behind an OpenAI-compatible endpoint. See docs/rewards.md."""

    url: Url | None = None
    """Unset, it comes from the environment."""
    model: str | None = None
    """Unset, it comes from the environment."""
    instruction: str | None = None
    """A yes-or-no question about `response`, `question` and `references`. Unset, it compares the answers."""
    temperature: NonNegative = 0.0
    """Of the judge's reply."""
    max_tokens: Count = 1024
    """Of the judge's reply."""
    extra_body: Annotated[dict[str, Any], BeforeValidator(typed)] = {}
    """More fields for the request. `null` removes one."""
    concurrency: Count = 32
    """Requests in flight."""
    requests_per_minute: Positive | None = None
    """Unset, there is no limit."""
    retries: Natural = 4
    """After a request fails."""
    timeout_seconds: Positive = 300.0
    """For one request."""


class EvaluationConfig(Section):
    """See docs/evaluation.md."""

    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_p: RankBatch = 1.0
    """Needs a temperature."""
    top_k: TopK | None = None
    """Needs a temperature."""
    max_new_tokens: Count | None = None
    """Unset, as in training."""
    max_prompts: Count | None = None
    """Use the first so many rows of each benchmark."""
    samples: Count | None = None
    """Responses to each prompt. Unset, 1."""
    reward: Verifier | None = None
    """In place of `reward.name`."""
    judge: bool = False
    """Ask the judge after the rules."""
    save: bool = True
    """Keep the responses."""
    checkpoint: Annotated[Literal["latest", "best", "none"] | str, AfterValidator(_checkpoint)] = "latest"
    """When evaluating alone: one of these words, or a checkpoint's path."""

    @model_validator(mode="after")
    def _sampling_keys_need_sampling(self) -> Self:
        keys = changed(self, ["top_p", "top_k"]) + ["samples"] * ((self.samples or 1) > 1)
        if keys and not self.temperature:
            raise ValueError(f"evaluation.{keys[0]} has no effect while evaluation.temperature is 0")
        return self
