"""Metrics of a step's samples, and warnings about runs that waste their work."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from megatron_rl.batching.packs import Example
from megatron_rl.errors import TrainingError
from rollout.types import Sample

_log = logging.getLogger(__name__)
_WINDOW = 5
_LARGE_SURPLUS = 0.5


def sample_metrics(samples: Sequence[Sample], examples: Sequence[Example], budget: int | None) -> dict[str, float]:
    generated, trained = sum(len(sample.response_ids) for sample in samples), sum(each.length for each in examples)
    metrics = {
        "reward/mean": fmean(sample.reward for sample in samples),
        "rollout/prompts": len({sample.group for sample in samples}),
        "rollout/samples": len(samples),
        "rollout/tokens": generated,
        "rollout/length": generated / len(samples),
        "rollout/truncated": fmean(sample.truncated for sample in samples),
        "train/zero_advantage": fmean(example.advantage == 0 for example in examples),
    }
    if budget is not None:
        metrics |= {"budget/fill": trained / budget, "budget/surplus_tokens": generated - trained}
    return metrics


class Watch:
    """Looks at the last few steps' metrics."""

    def __init__(self) -> None:
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)
        self._said: set[str] = set()

    def observe(self, metrics: Mapping[str, float]) -> None:
        self._recent.append(metrics)
        if metrics["train/skipped"]:
            _log.warning("Step %d's gradient is not finite, so it was not applied.", metrics["step"])
        if len(self._recent) < _WINDOW:
            return
        if all(step["train/skipped"] for step in self._recent):
            raise TrainingError(f"the gradient was not finite {_WINDOW} steps in a row. None of them was applied")
        if (
            median(step.get("budget/surplus_tokens", 0) / step["rollout/tokens"] for step in self._recent)
            > _LARGE_SURPLUS
        ):
            self._say_once(
                "Most generated tokens fall outside the token budget and are dropped. "
                "Lower rollout.prompts, or raise algorithm.token_budget."
            )
        if all(step["train/zero_advantage"] == 1 for step in self._recent):
            self._say_once(
                f"For {_WINDOW} steps every group's rewards have tied, so the rewards teach nothing. "
                "Check the reward, rollout.group_size and rollout.max_new_tokens."
            )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning(message)
