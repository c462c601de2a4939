"""The sections about the updates and the training loop: `router`, `optimizer`, `trainer` and `guard`."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from megatron_rl.config.fields import (
    AtLeastTwo,
    Count,
    Fraction,
    Location,
    Natural,
    NonNegative,
    OneOrList,
    Positive,
    Section,
    ZeroToOne,
    require_defaults,
)

Beta = Annotated[float, Field(ge=0, lt=1)]
GuardMetric = Literal["grad_norm", "mismatch", "entropy", "length", "imbalance", "dead_experts", "disagreement"]


class RouterConfig(Section):
    """How the routers of an MoE are trained. See docs/stability.md."""

    replay: Literal["none", "trainer", "rollout"] = "none"
    """Route replay: train with the experts that the engine chose (`rollout`, R3), or that the old policy chose
    (`trainer`, R2)."""
    balance_coef: NonNegative = 0.0
    """The weight of the routers' load-balancing loss."""
    z_coef: NonNegative = 0.0
    """The weight of the routers' z-loss."""
    freeze: bool = False
    """Leave the routers' weights untrained."""
    bias_update_rate: NonNegative = 0.0
    """How far each update moves Ling 2's expert bias towards an even load. 0 freezes the bias."""
    fp32: bool = True
    """Compute router logits in fp32. `false` computes them in `model.dtype`."""
    shift_weighting: bool = False
    """RSPO: lower the weight of tokens whose router scores have shifted since the start of the step."""
    shift_floor: Fraction = 0.8
    """The lowest weight that `router.shift_weighting` gives a token."""
    compare_with_engine: bool = True
    """Record the experts that the engine chose, for the metric `router/agreement`. `false` saves that memory."""

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if not self.shift_weighting:
            require_defaults(self, "router", ["shift_floor"], "without router.shift_weighting")
        if self.bias_update_rate and self.freeze:
            raise ValueError("router.bias_update_rate has no effect with router.freeze, which holds the bias too")
        if self.replay == "rollout" and not self.compare_with_engine:
            raise ValueError("router.compare_with_engine=false has no effect with router.replay=rollout")
        return self


class OptimizerConfig(Section):
    """The policy's optimizer and its learning rate schedule. The schedule counts optimizer updates, not steps."""

    name: Literal["adamw", "sgd"] = "adamw"
    """The optimizer: AdamW, or SGD without momentum."""
    lr: NonNegative = 1e-6
    """The policy's learning rate, after warm-up and before any decay."""
    lr_responses: Count | None = None
    """The number of responses a step that `optimizer.lr` was tuned for. When set, the rate is multiplied by √(this
    run's responses a step / that number)."""
    warmup_updates: Natural = 0
    """The number of applied updates over which the learning rate rises linearly to `optimizer.lr`."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """The shape of the learning rate's decay, which starts at the end of warm-up."""
    decay_updates: Count | None = None
    """The update at which the learning rate's decay ends. Unset, it is the run's last update, so set it if you may
    raise `trainer.steps` later."""
    final_share: ZeroToOne = 0.0
    """The learning rate at the end of its decay, as a share of `optimizer.lr`."""
    weight_decay: NonNegative = 0.0
    """The policy's weight decay. Norms and biases are not decayed."""
    clip_grad: Positive | None = 1.0
    """The norm to which the policy's gradient is clipped. `null` turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its first and second moments."""
    eps: Positive = 1e-8
    """The ε that AdamW adds to its denominator."""
    offload: bool = False
    """Keep AdamW's moments and the master weights in host memory, which frees 12 bytes of GPU memory a parameter."""

    @model_validator(mode="after")
    def _adam_keys_need_adam(self) -> Self:
        if self.name != "adamw":
            require_defaults(self, "optimizer", ["betas", "eps", "offload"], "without optimizer.name=adamw")
        if self.decay == "none":
            require_defaults(self, "optimizer", ["decay_updates", "final_share"], "without optimizer.decay")
        return self


class TrainerConfig(Section):
    """The length of a run, its folder, its micro-batches, and when it saves and evaluates.

    See docs/runs.md and docs/faults.md.
    """

    steps: Natural = 100
    """The number of steps to train. A step is one rollout and the optimizer updates on it."""
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """The random seed of the prompts' order, of sampling and of upcycling."""
    output_dir: Location = Path("runs/run")
    """The run folder, which holds the metrics, the checkpoints and the final model. Unset, it is `runs/NAME`, after the
    config's name."""
    micro_batch_tokens: Count = 4096
    """The most tokens in one packed micro-batch. A longer sample is not cut, and gets a micro-batch of its own."""
    head_chunk_tokens: Count | Literal["auto"] = "auto"
    """The number of positions whose output logits are in memory at once. A lower value saves memory. `auto`
    is 4,096 where a GPU fuses the softmax, and otherwise 512. A CPU takes more, while their logits fit in 256 MiB."""
    share_prompts: bool | Literal["auto"] = "auto"
    """Compute a group's prompt once for all its responses, and a prefix once for all the sequences of an episode that
    have it. `auto` shares in each mini-batch where the tokens that this saves outweigh attention's copies of keys."""
    metrics_share: Fraction = 0.125
    """The least share of a mini-batch's tokens that metrics such as `train/entropy` and `mismatch/kl` cover. Responses
    with zero advantage are computed only to fill this share, and then without a backward pass."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    save_every: Natural = 50
    """The number of steps between checkpoints. 0 saves only when the run stops, and at a new best evaluation."""
    save_minutes: Positive | None = None
    """Also save a checkpoint after the first step that ends this many minutes after the last save."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept."""
    keep_best: bool = True
    """Save and keep a checkpoint of the step with the best `eval/accuracy`."""
    timeout_seconds: Positive = 7200.0
    """The deadline for writing a checkpoint, and for any one call to the ranks under Ray."""
    val_only: bool = False
    """Evaluate once and train nothing, as `megatron-rl eval` does."""
    eval_every: Natural = 50
    """The number of steps between evaluations. A run also evaluates before its first step and after its last, and with
    0 only then."""
    threads: Count | None = None
    """The number of CPU threads on a node, which its ranks divide among them. Unset, it is all the node's cores."""
    peak_teraflops: Positive | None = None
    """The peak TFLOP/s of one rank, for the metric `perf/mfu`. Unset, it is the bf16 peak of a known GPU."""
    profile_steps: OneOrList[Count] = []
    """The steps for which PyTorch profiler traces are written to `profiles/` in the run folder."""
    profile_ranks: OneOrList[Natural] = [0]
    """The ranks that are traced in the steps of `trainer.profile_steps`."""


class GuardConfig(Section):
    """The collapse guard, which compares each update's metrics with their recent history.

    See docs/faults.md#the-collapse-guard.
    """

    action: Literal["warn", "skip", "rollback"] = "warn"
    """What happens when the collapse guard trips: a warning, a skipped update, or a rollback to a healthy
    checkpoint."""
    watch: OneOrList[GuardMetric] = list(get_args(GuardMetric))
    """The metrics that the collapse guard watches. `[]` turns the guard off."""
    window: Count = 50
    """The number of recent steps whose median the collapse guard compares each metric with."""
    min_history: AtLeastTwo = 8
    """The number of steps that the collapse guard must have seen before a finite value can trip it."""
    tolerance: Positive = 1.0
    """Scales how far a metric may stray before the collapse guard trips. A higher value trips later."""
    max_actions: Count = 3
    """The most rollbacks in the whole run, or skipped steps in a row, before the collapse guard ends the run."""

    @model_validator(mode="after")
    def _history_fits(self) -> Self:
        if self.min_history > self.window:
            raise ValueError(f"guard.min_history={self.min_history} can never be met in guard.window={self.window}")
        if self.action == "warn":
            require_defaults(self, "guard", ["max_actions"], "without guard.action=skip or rollback")
        return self
