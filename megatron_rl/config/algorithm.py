"""The `algorithm` section. An algorithm is a set of independent choices: its name gives defaults, and set keys win."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config.fields import Count, Natural, NonNegative, Positive, RankBatch, Section, changed, code_reference

Advantage = Annotated[str, code_reference("grpo", "centred", "rloo", "reinforce", "reinforce_baseline", "gae")]
Objective = Annotated[str, code_reference("ppo", "gspo", "cispo", "opmd", "mpo")]
Filter = Annotated[str, code_reference("none", "tied", "outcome", "std")]
Preset = Literal[
    "grpo",
    "c3po",
    "gspo",
    "ppo",
    "dapo",
    "dr_grpo",
    "rloo",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "cispo",
    "opmd",
    "mpo",
    "sft",
]
type Normalizer = Literal["response", "token", "fixed", "budget"]
type Estimator = Literal["k1", "k2", "k3"]
type Correction = Literal["none", "importance", "tis", "icepop", "sequence_mask"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """The choices that a config may leave at null, settled."""

    advantage: str = "grpo"
    objective: str = "ppo"
    normalizer: Normalizer = "response"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    kl_estimator: Estimator = "k3"
    kl_in: Literal["loss", "reward"] = "loss"
    overlong: bool = False
    filter: str = "none"
    correction: Correction = "none"
    correction_low: float = 0.0
    correction_high: float = math.inf


_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "c3po": {"normalizer": "budget"},
    "gspo": {"objective": "gspo"},
    "ppo": {"advantage": "gae", "normalizer": "token", "kl_in": "reward"},
    "dapo": {"clip_high": 0.28, "filter": "outcome", "normalizer": "token", "overlong": True},
    "dr_grpo": {"advantage": "centred", "normalizer": "fixed"},
    "rloo": {"advantage": "rloo"},
    "reinforce_pp": {"advantage": "reinforce", "normalizer": "token", "kl_in": "reward"},
    "reinforce_pp_baseline": {"advantage": "reinforce_baseline", "normalizer": "token", "kl_estimator": "k2"},
    "cispo": {"objective": "cispo", "normalizer": "token"},
    "opmd": {"objective": "opmd", "advantage": "centred"},
    "mpo": {"objective": "mpo"},
    "sft": {"objective": "sft", "normalizer": "token"},
}
_SFT_KEYS = ("name", "normalizer", "kl_coef", "kl_estimator", "entropy_coef")
# The defaults that come with a choice.
_COMPANIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("objective", "gspo"): {"clip_low": 3e-4, "clip_high": 4e-4},
    ("objective", "cispo"): {"clip_low": 1.0},
    ("kl_in", "reward"): {"kl_estimator": "k1"},
    ("correction", "tis"): {"correction_high": 2.0},
    ("correction", "icepop"): {"correction_low": 0.5, "correction_high": 5.0},
    ("correction", "sequence_mask"): {"correction_low": 0.999, "correction_high": 1.002},
}


class AlgorithmConfig(Section):
    """A key left unset follows `algorithm.name`. See docs/algorithms.md and docs/stability.md."""

    name: Preset = "grpo"
    """A preset."""
    token_budget: Count | None = None
    """Response tokens in one update, over all ranks. `c3po` requires it."""
    updates_per_rollout: Count = 1
    """Optimizer updates in a step: mini-batches x epochs."""
    epochs: Count = 1
    """Passes over the step's mini-batches."""
    kl_coef: NonNegative = 0.0
    """KL to the starting model. At 0 no reference model is loaded."""
    entropy_coef: NonNegative = 0.0
    """An entropy bonus."""
    sft_coef: NonNegative = 0.0
    """A supervised term on the responses that were right."""
    kl_estimator: Estimator | None = None
    """Of that KL."""
    kl_in: Literal["loss", "reward"] | None = None
    """Where that KL is applied."""
    reference_reset_steps: Count | None = None
    """Make the policy the reference after this many steps."""
    reference_reset_kl: Positive | None = None
    """Or when `train/kl` passes this."""
    reference_reset_optimizer: bool = False
    """Clear Adam's moments then too."""
    advantage: Advantage | None = None
    """How rewards become advantages."""
    gamma: RankBatch = 1.0
    """The discount of `gae` and `reinforce`."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 1.0
    """GAE's λ."""
    objective: Objective | None = None
    """Each token's loss."""
    beta: Positive = 0.1
    """OPMD's τ, or MPO's β."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """With a negative advantage, the largest ratio that counts. verl uses 3."""
    overlong: bool | None = None
    """Add the `overlong` reward, as `dapo` does."""
    normalizer: Normalizer | None = None
    """What the sum of token losses is divided by."""
    clip_low: RankBatch | None = None
    """Usually 0.2; with `gspo` 3e-4, and with `cispo` 1."""
    clip_high: Positive | None = None
    """Usually 0.2; with `gspo` 4e-4, and with `dapo` 0.28."""
    filter: Filter | None = None
    """Which groups are dropped."""
    max_filtered: Positive = 10.0
    """Stop when a step filters out this many times the groups that pass, or that a batch or the pool holds."""
    std_beta: Positive = 0.5
    """The `std` filter's threshold, as a share of the usual deviation."""
    correction: Correction | None = None
    """For the gap between engine and trainer. Unset, it follows `rollout.mode`."""
    correction_low: Annotated[float, Field(ge=0, le=1)] | None = None
    """The correction's lower bound."""
    correction_high: Annotated[float, Field(ge=1)] | None = None
    """The correction's upper bound."""
    off_policy_mask: NonNegative | None = None
    """Leave out bad responses whose mean log(engine / policy) is above this."""

    @property
    def mini_batches(self) -> int:
        return self.updates_per_rollout // self.epochs

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef) or self.method().objective == "mpo"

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
        if self.name == "sft" and (keys := changed(self, [k for k in type(self).model_fields if k not in _SFT_KEYS])):
            raise ValueError(f"algorithm.{keys[0]} has no effect with algorithm.name=sft")
        if self.name == "sft" and method.normalizer not in ("token", "response"):
            raise ValueError("algorithm.name=sft takes algorithm.normalizer=token or response")
        if method.normalizer == "budget" and self.token_budget is None:
            cause = "normalizer=budget" if self.normalizer else f"name={self.name}"
            raise ValueError(f"algorithm.{cause} needs algorithm.token_budget, the response tokens in one update")
        if self.updates_per_rollout % self.epochs:
            raise ValueError(
                f"algorithm.updates_per_rollout={self.updates_per_rollout} counts the updates of all epochs, so it "
                f"must be a multiple of algorithm.epochs={self.epochs}"
            )
        if method.objective in ("opmd", "mpo") and (self.token_budget or method.normalizer != "response"):
            raise ValueError(
                f"the {method.objective} objective is about whole responses, so it takes no algorithm.token_budget "
                "and no other algorithm.normalizer"
            )
        if method.objective in ("gspo", "opmd") and method.advantage in ("gae", "reinforce"):
            raise ValueError(
                f"the {method.objective} objective needs one advantage a response, unlike {method.advantage}"
            )
        return self

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        method = self.method()
        resets = self.reference_reset_steps or self.reference_reset_kl
        for keys, has_effect, need in [
            (["max_filtered"], method.filter != "none", "algorithm.filter"),
            (["std_beta"], method.filter == "std", "algorithm.filter=std"),
            (["gamma"], method.advantage in ("gae", "reinforce"), "algorithm.advantage=gae or reinforce"),
            (["gae_lambda"], method.advantage == "gae", "algorithm.advantage=gae"),
            (["beta"], method.objective in ("opmd", "mpo"), "algorithm.objective=opmd or mpo"),
            (["dual_clip"], method.objective in ("ppo", "gspo"), "algorithm.objective=ppo or gspo"),
            (["clip_low", "clip_high"], method.objective in ("ppo", "gspo", "cispo"), "an objective that clips"),
            (["advantage"], method.objective != "mpo", "an objective that uses it"),
            (["kl_estimator", "kl_in", "reference_reset_kl"], self.kl_coef, "algorithm.kl_coef"),
            (["reference_reset_steps"], self.needs_reference, "algorithm.kl_coef"),
            (["reference_reset_optimizer"], resets, "algorithm.reference_reset_steps or reference_reset_kl"),
        ]:
            if not has_effect and (idle := changed(self, keys)):
                raise ValueError(f"algorithm.{idle[0]} has no effect without {need}")
        if method.objective == "mpo" and method.kl_in == "reward":
            raise ValueError("algorithm.kl_in=reward has no effect on the mpo objective")
        return self


class SftConfig(Section):
    """For `algorithm.name=sft`. See docs/sft.md."""

    batch_size: Count = 32
    """Rows in an update, over all ranks."""
    epochs: Count | None = None
    """Sets `trainer.steps`."""
    max_tokens: Count | None = None
    """Leave out longer rows, replies included."""
    keep_epochs: bool = True
    """Never remove an epoch's checkpoint."""


class CriticConfig(Section):
    """PPO's critic. The kind of optimizer and the schedule are the actor's."""

    lr: NonNegative = 1e-5
    """The learning rate."""
    weight_decay: NonNegative = 0.0
    """Norms and biases are not decayed."""
    clip_grad: Positive | None = 1.0
    """The largest gradient norm. `null` is off."""
    value_clip: Positive | None = 0.5
    """How far a value may move in a step. `null` is off."""
    warmup_steps: Natural = 0
    """Steps in which only the critic learns."""
