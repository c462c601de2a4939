"""The collapse guard. It compares each update's figures with their own recent history."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from megatron_rl.checkpoints.state import State
from megatron_rl.config import Config
from megatron_rl.policy.policy import GuardAction

_log = logging.getLogger(__name__)
_DEVIATIONS = 4 * 1.4826  # Four standard deviations, in units of the median absolute deviation.
_CALM = 0.5


class Gauge(NamedTuple):
    metric: str
    factor: float
    """The smallest change from the usual value that can trip it."""
    floor: float
    """Smaller values are noise, and count as this."""
    either_way: bool = False


_GAUGES = {
    "grad_norm": Gauge("train/grad_norm", 4, 1e-12),
    "mismatch": Gauge("mismatch/kl", 5, 2e-4),
    "entropy": Gauge("train/entropy", 4, 0.01, either_way=True),
    "length": Gauge("rollout/length", 3, 1, either_way=True),
    "imbalance": Gauge("router/imbalance", 1.5, 1),
    "dead_experts": Gauge("router/dead_experts", 4, 8),
    "disagreement": Gauge("router/agreement", 3, 0.02),
}


class CollapseGuard:
    def __init__(self, config: Config) -> None:
        self._settings = config.guard
        self._updates = config.algorithm.updates_per_rollout
        size = config.guard.window * self._updates
        self._history: dict[str, deque[float]] = {name: deque(maxlen=size) for name in config.guard.watch}
        self._calm_steps: set[int] = set()
        self._skipped_steps = self.rollbacks = 0
        self._events: list[dict[str, Any]] = []
        self._strain = 0.0
        self._tripped: set[str] = set()

    def judge(self, step: int, metrics: Mapping[str, float]) -> GuardAction:
        """Called with an update's metrics, before it is applied."""
        action = self._settings.action
        values = self._values(metrics)
        tripped = set()
        for name, value in values.items():
            strain = self._strain_of(name, value)
            self._strain = max(self._strain, strain)
            if strain > 1:
                tripped.add(name)
                self._announce(step, name, value)
        self._tripped = tripped
        # A warning changes nothing, so the run's new level becomes its history.
        if not tripped or action == "warn":
            for name, value in values.items():
                self._history[name] += [_level(name, value)] * math.isfinite(value)
        return "apply" if not tripped or action == "warn" else action

    def close_step(self, step: int) -> list[dict[str, Any]]:
        """Returns what tripped in the step."""
        if self._strain <= _CALM:
            self._calm_steps.add(step)
        self._skipped_steps = self._skipped_steps + 1 if self._events and self._settings.action == "skip" else 0
        events = self._events
        self._events = []
        self._strain = 0.0
        return events

    @property
    def has_skipped_too_long(self) -> bool:
        return self._skipped_steps > self._settings.max_actions

    def healthy(self, steps: list[int]) -> list[int]:
        """Figures are taken before an update, so it is the step after a checkpoint that vouches for its weights."""
        return [step for step in steps if step == 0 or step + 1 in self._calm_steps]

    def refuges(self, steps: list[int]) -> list[int]:
        """Of these checkpoints, newest first, those that a rollback may need."""
        return self.healthy(steps)[:1] if self._settings.action == "rollback" else []

    def state(self) -> State:
        history = {name: list(values) for name, values in self._history.items()}
        counts = {"skipped_steps": self._skipped_steps, "rollbacks": self.rollbacks}
        return {"history": history, "calm_steps": sorted(self._calm_steps), **counts}

    def restore(self, state: State) -> None:
        self.recall(state)
        self._calm_steps = set(state["calm_steps"])
        self._skipped_steps = state["skipped_steps"]
        self.rollbacks = state["rollbacks"]

    def recall(self, state: State) -> None:
        """Take back the history alone."""
        for name, values in self._history.items():
            values.clear()
            values.extend(state["history"].get(name, []))

    def _values(self, metrics: Mapping[str, float]) -> dict[str, float]:
        found = {name: metrics[_GAUGES[name].metric] for name in self._history if _GAUGES[name].metric in metrics}
        if "disagreement" in found:
            found["disagreement"] = 1 - found["disagreement"]
        if found.get("grad_norm") == 0:  # All rewards tied, which says nothing of the model's health.
            del found["grad_norm"]
        return {name: value if math.isfinite(value) else math.inf for name, value in found.items()}

    def _strain_of(self, name: str, value: float) -> float:
        """The distance from the usual value, on a log scale, as a share of the distance that trips."""
        history = self._history[name]
        gauge = _GAUGES[name]
        if math.isinf(value) or len(history) < self._settings.min_history * self._updates:
            return math.inf if math.isinf(value) else 0.0
        usual = median(history)
        limit = max(math.log(gauge.factor), _DEVIATIONS * median(abs(each - usual) for each in history))
        distance = _level(name, value) - usual
        return (abs(distance) if gauge.either_way else distance) / (limit * self._settings.tolerance)

    def _announce(self, step: int, name: str, value: float) -> None:
        action = self._settings.action
        usual = math.exp(median(self._history[name] or [math.nan]))
        self._events.append({"step": step, "figure": name, "value": value, "usual": usual, "action": action})
        if action != "warn" or name not in self._tripped:
            outcome = {"warn": "", "skip": " The update is skipped.", "rollback": " The run rolls back."}[action]
            _log.warning(
                "Collapse guard, step %d: %s is %.3g, against a usual %.3g.%s", step, name, value, usual, outcome
            )


def _level(name: str, value: float) -> float:
    return math.log(max(value, _GAUGES[name].floor))
