"""The `algorithm` section. An algorithm is a set of independent choices: its name gives defaults, and set keys win."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config.fields import Count, NonNegative, Positive, Section, Share, changed

type Objective = Literal["ppo", "gspo"]
type Normalizer = Literal["response", "token", "budget"]
type Filter = Literal["none", "tied", "std"]
type Correction = Literal["none", "importance", "tis", "icepop", "sequence_mask"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """The choices that a config may leave at null, settled."""

    objective: Objective = "ppo"
    normalizer: Normalizer = "response"
    clip_low: float = 0.2
    clip_high: float = 0.2
    filter: Filter = "none"
    correction: Correction = "none"
    correction_low: float = 0.0
    correction_high: float = math.inf


_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "c3po": {"normalizer": "budget"},
    "gspo": {"objective": "gspo"},
}
# The defaults that come with a choice.
_COMPANIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("objective", "gspo"): {"clip_low": 3e-4, "clip_high": 4e-4},
    ("correction", "tis"): {"correction_high": 2.0},
    ("correction", "icepop"): {"correction_low": 0.5, "correction_high": 5.0},
    ("correction", "sequence_mask"): {"correction_low": 0.999, "correction_high": 1.002},
}


class AlgorithmConfig(Section):
    name: Literal["grpo", "c3po", "gspo"] = "grpo"
    token_budget: Count | None = None
    updates_per_rollout: Count = 1
    epochs: Count = 1
    kl_coef: NonNegative = 0.0
    entropy_coef: NonNegative = 0.0
    objective: Objective | None = None
    normalizer: Normalizer | None = None
    clip_low: Share | None = None
    clip_high: Positive | None = None
    filter: Filter | None = None
    max_filtered: Positive = 10.0
    std_beta: Positive = 0.5
    correction: Correction | None = None
    correction_low: Annotated[float, Field(ge=0, le=1)] | None = None
    correction_high: Annotated[float, Field(ge=1)] | None = None
    off_policy_mask: NonNegative | None = None

    @property
    def mini_batches(self) -> int:
        return self.updates_per_rollout // self.epochs

    def method(self, correction: Correction = "none") -> Method:
        """`correction` is the default that the way of generating calls for."""
        own = {field.name: getattr(self, field.name) for field in fields(Method)}
        chosen: dict[str, Any] = {"correction": correction} | _PRESETS[self.name]
        chosen |= {key: value for key, value in own.items() if value is not None}
        companions = (_COMPANIONS.get(choice, {}) for choice in chosen.items())
        return Method(**{key: value for each in companions for key, value in each.items()} | chosen)

    @model_validator(mode="after")
    def _choices_fit(self) -> Self:
        method = self.method()
        if method.normalizer == "budget" and self.token_budget is None:
            cause = "normalizer=budget" if self.normalizer else f"name={self.name}"
            raise ValueError(f"algorithm.{cause} needs algorithm.token_budget, the response tokens in one update")
        if self.updates_per_rollout % self.epochs:
            raise ValueError(
                f"algorithm.updates_per_rollout={self.updates_per_rollout} counts the updates of all epochs, so it "
                f"must be a multiple of algorithm.epochs={self.epochs}"
            )
        if method.filter == "none" and changed(self, ["max_filtered"]):
            raise ValueError("algorithm.max_filtered has no effect without algorithm.filter")
        if method.filter != "std" and changed(self, ["std_beta"]):
            raise ValueError("algorithm.std_beta has no effect without algorithm.filter=std")
        return self
