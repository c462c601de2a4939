"""The `algorithm`, `sft` and `critic` sections."""

from dataclasses import fields
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    ZeroToOne,
    code_reference,
    require_defaults,
)
from megatron_rl.config.presets import Correction, Estimator, Method, Normalizer, Preset, resolve_method

Advantage = Annotated[str, code_reference("grpo", "centred", "rloo", "reinforce", "reinforce_baseline", "gae", "prime")]
Objective = Annotated[str, code_reference("ppo", "gspo", "cispo", "opmd", "mpo")]
Filter = Annotated[str, code_reference("none", "tied", "outcome", "accuracy", "std")]
SUPERVISED = ("sft", "dpo")
"""The presets that learn from the responses in the data, and generate none."""
_SUPERVISED_KEYS = {
    "sft": ("name", "normalizer", "kl_coef", "kl_estimator", "entropy_coef", "distill_coef"),
    "dpo": ("name", "beta", "sft_coef", "distill_coef", "reference_reset_steps", "reference_reset_optimizer"),
}


class ProcessRewardConfig(Section):
    """PRIME's implicit process reward model.

    It uses the same kind of optimizer and the same schedule as the policy. See docs/algorithms.md#prime.
    """

    beta: Positive = 0.05
    """The factor on a response's summed log-ratio in the process reward model's loss."""
    coef: Positive = 1.0
    """The weight of the process rewards in the advantage, where the outcome reward has a weight of 1."""
    update: Literal["before", "after"] = "before"
    """Whether the process reward model learns from a step's responses before it scores them, or after."""
    lr: Positive = 1e-6
    """The process reward model's learning rate."""
    weight_decay: NonNegative = 0.0
    """The process reward model's weight decay. Norms and biases are not decayed."""
    clip_grad: Positive | None = 10.0
    """The norm to which the process reward model's gradient is clipped. `null` turns clipping off."""


class AlgorithmConfig(Section):
    """The training method: advantages, objective, KL term and filter.

    A key that you leave unset takes the value of the preset in `algorithm.name`. See docs/algorithms.md and
    docs/stability.md.
    """

    name: Preset = "grpo"
    """The preset that gives the other `algorithm` keys their defaults."""
    token_budget: Count | None = None
    """The number of response tokens in each optimizer update, over all ranks. `algorithm.name=c3po` requires it."""
    updates_per_rollout: Count = 1
    """The number of optimizer updates in a step, which is mini-batches times `algorithm.epochs`."""
    epochs: Count = 1
    """The number of passes over a step's mini-batches."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL penalty to the reference model, which is the starting model. At 0 the penalty is off, and no
    reference model is loaded for it."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus in the loss."""
    sft_coef: NonNegative = 0.0
    """The weight of an extra supervised loss on the responses that were right, or in DPO on the chosen ones."""
    distill_coef: NonNegative = 0.0
    """The weight of an extra loss: the mean KL from the policy to the `teacher`."""
    kl_estimator: Estimator | None = None
    """The estimator of the KL penalty. Most presets use `k3` in the loss, and `k1` in the reward."""
    kl_in: Literal["loss", "reward"] | None = None
    """Whether the KL penalty is added to the loss or subtracted from each token's reward."""
    reference_reset_steps: Count | None = None
    """Copy the policy into the reference model after every so many steps."""
    reference_reset_kl: Positive | None = None
    """Copy the policy into the reference model when the metric `train/kl` passes this value."""
    reference_reset_optimizer: bool = False
    """Clear AdamW's moments whenever the reference model is reset."""
    advantage: Advantage | None = None
    """The estimator that turns rewards into advantages."""
    gamma: Fraction = 1.0
    """The discount factor of the `gae` and `reinforce` advantages."""
    gae_lambda: ZeroToOne = 1.0
    """The λ of the `gae` advantage, which trades bias (0) against variance (1)."""
    objective: Objective | None = None
    """The policy loss of each token."""
    beta: Positive = 0.1
    """The τ of the `opmd` objective, or the β of the `mpo` objective and of DPO."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """The largest probability ratio that counts for a token with a negative advantage. verl uses 3. Unset, there is no
    such limit."""
    overlong: bool | None = None
    """Add the `overlong` length penalty to the reward, as the `dapo` preset does."""
    normalizer: Normalizer | None = None
    """What the sum of the token losses is divided by. verl calls this `loss_agg_mode`."""
    clip_low: Fraction | None = None
    """The probability ratio is clipped below at 1 minus this value. Unset, it is 0.2, or 3e-4 with `gspo` and 1 with
    `cispo`."""
    clip_high: Positive | None = None
    """The probability ratio is clipped above at 1 plus this value. Unset, it is 0.2, or 4e-4 with `gspo` and 0.28 with
    `dapo`."""
    filter: Filter | None = None
    """Dynamic sampling: the rule that drops groups before training. New prompts take their place."""
    max_filtered: Positive = 10.0
    """Stop the run when one step's filter drops this many times as many groups as pass it, or as a batch or the rollout
    buffer holds."""
    std_beta: Positive = 0.5
    """The threshold of `algorithm.filter=std`, as a share of the running mean of a group's standard deviation."""
    accuracy_low: ZeroToOne = 0.2
    """The lowest accuracy of a group that `algorithm.filter=accuracy` keeps."""
    accuracy_high: ZeroToOne = 0.8
    """The highest accuracy of a group that `algorithm.filter=accuracy` keeps."""
    correction: Correction | None = None
    """The importance weighting that corrects for the gap between the engine's policy and the trainer's. Unset, it
    follows `rollout.mode` and `rollout.quantization`."""
    correction_low: ZeroToOne | None = None
    """The lower bound on the importance ratio in `algorithm.correction`."""
    correction_high: Annotated[float, Field(ge=1)] | None = None
    """The upper bound on the importance ratio in `algorithm.correction`."""
    off_policy_mask: NonNegative | None = None
    """Leave out of the loss each response with a negative advantage whose mean log(engine / policy) is above this
    value."""
    process_reward: ProcessRewardConfig = ProcessRewardConfig()

    @property
    def mini_batches(self) -> int:
        return self.updates_per_rollout // self.epochs

    @property
    def trains_on_pairs(self) -> bool:
        """Whether each row gives a chosen and a rejected response, which lie in one pack."""
        return self.name == "dpo"

    @property
    def has_process_reward(self) -> bool:
        """Whether a second language model trains beside the policy, with an optimizer of its own."""
        return self.method().advantage == "prime"

    @property
    def needs_teacher(self) -> bool:
        return self.name == "distill" or bool(self.distill_coef)

    @property
    def needs_rewards(self) -> bool:
        """False in distillation, which only logs the rewards that it is given."""
        return self.name != "distill"

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef) or self.needs_reference_in_loss or self.has_process_reward

    @property
    def needs_reference_in_loss(self) -> bool:
        """Whether the loss reads the reference model's log-probs. Otherwise only the advantages may."""
        method = self.method()
        return method.objective in ("mpo", "dpo") or (bool(self.kl_coef) and method.kl_in == "loss")

    def method(self, correction: Correction = "none") -> Method:
        """Resolve the unset keys. `correction` is the default correction, which depends on the rollout."""
        given = self.model_dump(include={field.name for field in fields(Method)}, exclude_none=True)
        return resolve_method(self.name, given, correction)

    @model_validator(mode="after")
    def _presets_without_advantages_fit(self) -> Self:
        if self.name in SUPERVISED:
            rl_keys = [key for key in type(self).model_fields if key not in _SUPERVISED_KEYS[self.name]]
            require_defaults(self, "algorithm", rl_keys, f"with algorithm.name={self.name}")
            if self.method().normalizer not in ("token", "response"):
                raise ValueError("algorithm.name=sft takes algorithm.normalizer=token or response")
        if self.name == "distill":
            keys = ("distill_coef", "objective", "advantage", "kl_in", "overlong", "off_policy_mask")
            require_defaults(self, "algorithm", keys, "with algorithm.name=distill, which has no advantages")
        return self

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
        if method.objective in ("opmd", "mpo") and (self.token_budget or method.normalizer != "response"):
            raise ValueError(
                f"the {method.objective} objective is about whole responses, so it takes no algorithm.token_budget "
                "and no other algorithm.normalizer"
            )
        if method.objective in ("gspo", "opmd") and method.advantage in ("gae", "reinforce", "prime"):
            raise ValueError(
                f"the {method.objective} objective needs one advantage a response, unlike {method.advantage}"
            )
        if self.accuracy_low > self.accuracy_high:
            raise ValueError(f"algorithm.accuracy_low is above algorithm.accuracy_high={self.accuracy_high}")
        return self

    @model_validator(mode="after")
    def _prime_fits(self) -> Self:
        if not self.has_process_reward:
            keys = ProcessRewardConfig.model_fields
            require_defaults(self.process_reward, "algorithm.process_reward", keys, "without algorithm.name=prime")
        elif self.method().objective == "mpo":
            raise ValueError("the prime advantage has no effect on the mpo objective")
        elif self.reference_reset_steps or self.reference_reset_kl:
            raise ValueError("PRIME's process rewards are measured against the reference model, so it cannot be reset")
        elif self.beta != type(self).model_fields["beta"].default:
            raise ValueError("algorithm.beta has no effect on PRIME, whose β is algorithm.process_reward.beta")
        return self

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        method = self.method()
        resets = self.reference_reset_steps or self.reference_reset_kl
        for keys, has_effect, need in [
            (["max_filtered"], method.filter != "none", "algorithm.filter"),
            (["std_beta"], method.filter == "std", "algorithm.filter=std"),
            (["accuracy_low", "accuracy_high"], method.filter == "accuracy", "algorithm.filter=accuracy"),
            (["gamma"], method.advantage in ("gae", "reinforce"), "algorithm.advantage=gae or reinforce"),
            (["gae_lambda"], method.advantage == "gae", "algorithm.advantage=gae"),
            (["beta"], method.objective in ("opmd", "mpo", "dpo"), "algorithm.objective=opmd or mpo, or DPO"),
            (["dual_clip"], method.objective in ("ppo", "gspo"), "algorithm.objective=ppo or gspo"),
            (["clip_low", "clip_high"], method.objective in ("ppo", "gspo", "cispo"), "an objective that clips"),
            (["advantage"], method.objective != "mpo", "an objective that uses it"),
            (["kl_estimator", "kl_in", "reference_reset_kl"], self.kl_coef, "algorithm.kl_coef"),
            (["reference_reset_steps"], self.needs_reference, "algorithm.kl_coef"),
            (["reference_reset_optimizer"], resets, "algorithm.reference_reset_steps or reference_reset_kl"),
        ]:
            if not has_effect:
                require_defaults(self, "algorithm", keys, f"without {need}")
        if method.objective == "mpo" and method.kl_in == "reward":
            raise ValueError("algorithm.kl_in=reward has no effect on the mpo objective")
        return self


class SftConfig(Section):
    """Supervised training, with `algorithm.name=sft` or `dpo`. See docs/sft.md."""

    batch_size: Count = 32
    """The number of rows in each supervised update, over all ranks. In DPO, a row is a pair."""
    epochs: Count | None = None
    """The number of passes over the supervised data. When set, it decides `trainer.steps`."""
    max_tokens: Count | None = None
    """Leave out supervised rows that have more tokens than this, replies included. Of a pair, the prompt and the
    longer reply count."""
    keep_epochs: bool = True
    """Keep the checkpoint of every epoch, whatever `trainer.keep_checkpoints` says."""


class CriticConfig(Section):
    """PPO's value model.

    It uses the same kind of optimizer and the same schedule as the policy. See docs/algorithms.md#ppos-critic.
    """

    lr: NonNegative = 1e-5
    """The critic's learning rate."""
    weight_decay: NonNegative = 0.0
    """The critic's weight decay. Norms and biases are not decayed."""
    clip_grad: Positive | None = 1.0
    """The norm to which the critic's gradient is clipped. `null` turns clipping off."""
    value_clip: Positive | None = 0.5
    """How far the value loss lets a token's value move within a step. `null` turns value clipping off."""
    warmup_steps: Natural = 0
    """The number of steps at the start of a run in which only the critic learns."""
