"""The sections about updates and their upkeep: `router`, `optimizer`, `trainer` and `guard`."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Location,
    Natural,
    NonNegative,
    Positive,
    RankBatch,
    Section,
    as_list,
    changed,
)

Beta = Annotated[float, Field(ge=0, lt=1)]


Figure = Literal["grad_norm", "mismatch", "entropy", "length", "imbalance", "dead_experts", "disagreement"]


class RouterConfig(Section):
    """See docs/stability.md."""

    replay: Literal["none", "trainer", "rollout"] = "none"
    """Use the experts that the engine chose (`rollout`, R3), or that the old policy did (`trainer`, R2)."""
    balance_coef: NonNegative = 0.0
    """The router balance loss."""
    z_coef: NonNegative = 0.0
    """The router z-loss."""
    freeze: bool = False
    """Do not train the routers."""
    bias_update_rate: NonNegative = 0.0
    """The step of Ling 2's expert bias in each update. 0 freezes it."""
    fp32: bool = True
    """`false` computes router logits in the model's type."""
    shift_weighting: bool = False
    """RSPO: lower the weight of tokens whose routes have shifted."""
    shift_floor: RankBatch = 0.8
    """RSPO's lowest weight."""
    compare_with_engine: bool = True
    """Record the engine's routes, for `router/agreement`."""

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
    """Schedules count updates, not steps."""

    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has no momentum."""
    lr: NonNegative = 1e-6
    """The learning rate."""
    lr_responses: Count | None = None
    """The responses a step that `lr` was tuned for. The rate is scaled by √(this run's / these)."""
    warmup_updates: Natural = 0
    """The rate rises linearly over this many applied updates."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """From the end of warm-up."""
    decay_updates: Count | None = None
    """The update at which the decay ends. Unset, the run's last: set it if you may raise `trainer.steps`."""
    final_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the rate at which the decay ends."""
    weight_decay: NonNegative = 0.0
    """Norms and biases are not decayed."""
    clip_grad: Positive | None = 1.0
    """The largest gradient norm. `null` is off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's."""
    eps: Positive = 1e-8
    """AdamW's."""
    offload: bool = False
    """Keep AdamW's moments and the master weights in host memory, which frees 12 bytes of GPU memory a parameter."""

    @model_validator(mode="after")
    def _adam_keys_need_adam(self) -> Self:
        if self.name != "adamw" and (keys := changed(self, ("betas", "eps", "offload"))):
            raise ValueError(f"optimizer.{keys[0]} has no effect without optimizer.name=adamw")
        if self.decay == "none" and (keys := changed(self, ("decay_updates", "final_share"))):
            raise ValueError(f"optimizer.{keys[0]} has no effect without optimizer.decay")
        return self


class TrainerConfig(Section):
    """See docs/runs.md and docs/faults.md."""

    steps: Natural = 100
    """A step is one rollout and its updates."""
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """Of the prompts' order, the samples and any upcycling."""
    output_dir: Location = Path("runs/run")
    """The run folder. Unless set, it is named after the config."""
    micro_batch_tokens: Count = 4096
    """Tokens in a pack. A longer sample gets a pack of its own, uncut."""
    head_chunk_tokens: Count = 512
    """Positions whose logits exist at once."""
    share_prompts: bool | Literal["auto"] = "auto"
    """Compute a group's prompt once. `auto` is on, except with `te` or `parallel.cp`."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass."""
    save_every: Natural = 50
    """Steps between checkpoints. 0 saves only on stopping, and at a new best evaluation."""
    save_minutes: Positive | None = None
    """Also save after the first step that ends this long after the last save."""
    keep_checkpoints: Count = 2
    """The newest that are kept."""
    keep_best: bool = True
    """Save and keep the step with the best `eval/accuracy`."""
    timeout_seconds: Positive = 7200.0
    """The deadline of a save, and of a call to the ranks under Ray."""
    val_only: bool = False
    """Evaluate once, and train nothing."""
    eval_every: Natural = 50
    """Steps between evaluations, besides those before the first step and after the last. 0 is only then."""
    threads: Count | None = None
    """CPU threads on a node, divided among its ranks. Unset, all its cores."""
    peak_teraflops: Positive | None = None
    """One rank's peak, for `perf/mfu`. Unset, a known GPU's in bf16."""
    profile_steps: Annotated[list[Count], BeforeValidator(as_list)] = []
    """Write PyTorch profiler traces of these steps to `profiles/`."""
    profile_ranks: Annotated[list[Natural], BeforeValidator(as_list)] = [0]
    """The ranks to trace."""


class GuardConfig(Section):
    """See docs/faults.md#the-collapse-guard."""

    action: Literal["warn", "skip", "rollback"] = "warn"
    """What a trip does."""
    watch: Annotated[list[Figure], BeforeValidator(as_list)] = list(get_args(Figure))
    """The figures to watch. `[]` turns the guard off."""
    window: Count = 50
    """The most steps that make a figure's history."""
    min_history: Annotated[Count, Field(ge=2)] = 8
    """The fewest."""
    tolerance: Positive = 1.0
    """Higher trips later."""
    max_actions: Count = 3
    """Rollbacks in all, or skipping steps in a row."""

    @model_validator(mode="after")
    def _history_fits(self) -> Self:
        if self.min_history > self.window:
            raise ValueError(f"guard.min_history={self.min_history} can never be met in guard.window={self.window}")
        if self.action == "warn" and changed(self, ["max_actions"]):
            raise ValueError("guard.max_actions has no effect without guard.action=skip or rollback")
        return self
