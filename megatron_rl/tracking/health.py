"""Warnings about settings and metrics which show that a run is wasting its work."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.config import Config
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.diagnosis import Finding
from megatron_rl.utils.errors import TrainingError
from moe.merge_error import TOO_MUCH_FOR_AN_EXPORT
from rollout.sglang.replies import DEFAULT_MASK_TOKENS, largest_top_k

_log = logging.getLogger(__name__)
_WINDOW = 5
_ADAPTER_GROWTH_STEPS = 20
"""A new adapter starts at zero, so even a healthy run loses most of its update in its first steps."""
_LOWEST_LORA_RATE = 1e-5

_SYMPTOMS: dict[str, tuple[Callable[[Metrics], bool], str]] = {
    "over_budget": (
        lambda step: step.get("budget/surplus_tokens", 0) > step.get("rollout/tokens", 0) / 2,
        "Most generated tokens fall outside the token budget and are dropped. "
        "Lower rollout.prompts, or raise algorithm.token_budget.",
    ),
    "retired": (
        lambda step: step["new/retired"] > step["new/trained"] / 4,
        "Many groups are retired before they finish, so training favours short responses. "
        "Raise rollout.max_staleness, or lower rollout.pool_size.",
    ),
    "masked": (
        lambda step: step.get("train/masked_share", 0) > 0.5,
        "Masks leave most tokens out of the loss. Widen algorithm.correction_low and correction_high, "
        "or raise algorithm.off_policy_mask.",
    ),
    "mismatch": (
        lambda step: step.get("mismatch/kl", 0) > 0.1 or step.get("mismatch/ess", 1) < 0.3,
        "The engine's policy is far from the trainer's: mismatch/kl is above 0.1, or mismatch/ess is below 0.3. "
        "If tokens are stale, lower rollout.max_staleness or optimizer.lr. Otherwise run megatron-rl doctor. "
        "See docs/stability.md.",
    ),
    "merge_error": (
        lambda step: step.get("mismatch/merge_error", 0) > 0.9 and step["step"] > _ADAPTER_GROWTH_STEPS,
        "The adapter's update is so small that over 90% of it is rounded away in the engine's bf16 weights, so "
        "the responses lag behind what has been learned. Raise optimizer.lr or model.lora.alpha. "
        "See docs/lora.md#rounding-in-bf16.",
    ),
}
"""For each cause, a test on one step's metrics, and the advice to give when it holds for most of the recent steps."""


def config_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each setting that is valid, but probably does not do what the user meant."""
    algorithm = config.algorithm
    if config.needs_sampling_mask and config.rollout.engine == "sglang":
        yield from _top_k_warnings(config.rollout)
    for key, texts in {"rollout.stop": config.rollout.stop, "data.prefill": [config.data.prefill or ""]}.items():
        if any(re.search(r"\\n(?![a-z])", text) for text in texts):  # LaTeX's \neq and the like are meant.
            yield (
                f"{key} holds a backslash and an n, not a line break. For a line break, use YAML's double quotes, "
                f"or on the command line bash's $'...'."
            )
    may_round = config.model.dtype != "float32" or config.rollout.quantization == "bf16"
    if config.model.lora and may_round and 0 < config.optimizer.lr < _LOWEST_LORA_RATE:
        yield (
            f"optimizer.lr={config.optimizer.lr:g} suits full training, and is low for LoRA. In bf16, most of a new "
            "adapter's update would be rounded away. Try 1e-4, and see docs/lora.md#rounding-in-bf16."
        )
    needs_several_updates = {
        "router.replay=trainer": config.router.replay == "trainer",
        "router.shift_weighting": config.router.shift_weighting,
        "GSPO": config.method.objective == "gspo",
        "The clip": algorithm.clip_low or algorithm.clip_high or algorithm.dual_clip,
    }
    for name, is_set in needs_several_updates.items():
        if is_set and algorithm.updates_per_rollout == 1:
            yield f"{name} acts between updates, so with algorithm.updates_per_rollout=1 it does nothing."


def _top_k_warnings(rollout: RolloutConfig) -> Iterator[str]:
    mask_tokens = str(rollout.server_setting("sampling_mask_max_tokens"))
    largest = largest_top_k(int(mask_tokens) if mask_tokens.isdecimal() else DEFAULT_MASK_TOKENS)
    if rollout.top_k and rollout.top_k > largest:
        yield (
            f"rollout.top_k={rollout.top_k} acts as {largest}, unless SGLang's sampling_mask_max_tokens is at least "
            f"{2 * rollout.top_k}. See docs/rollouts.md#top-k-and-top-p."
        )


def warn_of_rounded_export(run_spec: RunSpec, merge_error: float | None) -> None:
    """`merge_error` is that of the engine's type. If the export is in bf16, the engine is too."""
    if run_spec.dtype_name == "bfloat16" and merge_error and merge_error > TOO_MUCH_FOR_AN_EXPORT:
        _log.warning(
            "hf/ is in bf16, which rounds away %.0f%% of the adapter's update. adapter/ has all of it, and so has the "
            "model that this writes: megatron-rl export %s FOLDER --dtype float32",
            *(100 * merge_error, run_spec.config.trainer.output_dir),
        )


class HealthMonitor:
    """Finds problems in the last few steps' metrics, and stops a run whose gradient is never finite."""

    def __init__(self) -> None:
        self._recent: deque[Metrics] = deque(maxlen=_WINDOW)

    def observe(self, metrics: Metrics) -> None:
        # The prompt counters are totals. By those, one rollback that empties the buffer would look like a lasting loss.
        before = self._recent[-1] if self._recent else metrics
        new = {
            f"new/{fate}": metrics.get(f"prompts/{fate}", 0) - before.get(f"prompts/{fate}", 0)
            for fate in ("retired", "trained")
        }
        self._recent.append(metrics | new)
        if metrics["train/skipped"]:
            _log.warning("Step %d had a gradient that is not finite, so it was not applied.", metrics["step"])
        if sum(step["train/skipped"] == step["train/updates"] for step in self._recent) == _WINDOW:
            raise TrainingError(f"the gradient was not finite {_WINDOW} steps in a row. None of them was applied")

    def findings(self) -> Iterator[Finding]:
        for cause, (has_symptom, advice) in _SYMPTOMS.items():
            if len(self._recent) == _WINDOW and sum(map(has_symptom, self._recent)) > _WINDOW / 2:
                yield Finding(cause, advice)
