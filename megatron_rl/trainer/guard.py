"""The collapse guard. It compares each update's metrics with their own recent history."""

import logging
import math
from collections import deque
from statistics import median
from typing import Any, NamedTuple

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.checkpoints.state import State
from megatron_rl.config.trainer import GuardConfig
from megatron_rl.policy.policy import GuardAction
from megatron_rl.utils.errors import TrainingError

_log = logging.getLogger(__name__)
_DEVIATIONS = 4 * 1.4826  # Four standard deviations, in units of the median absolute deviation.
_HEALTHY_DEVIATION = 0.5


class WatchedMetric(NamedTuple):
    metric: str
    factor: float
    """The smallest change from the usual value that can trip it."""
    floor: float
    """Smaller values are noise, and count as this."""
    either_way: bool = False
    harmless: float = -math.inf
    """Values below this never trip it. A higher floor would not do, since it would hide the metric's usual spread."""


_WATCHED = {
    "grad_norm": WatchedMetric("train/grad_norm", 4, 1e-12),
    "mismatch": WatchedMetric("mismatch/kl", 5, 2e-4, harmless=5e-3),
    "entropy": WatchedMetric("train/entropy", 4, 0.01, either_way=True),
    "length": WatchedMetric("rollout/length", 3, 1, either_way=True),
    "imbalance": WatchedMetric("router/imbalance", 1.5, 1),
    "dead_experts": WatchedMetric("router/dead_experts", 4, 8),
    "disagreement": WatchedMetric("router/agreement", 3, 0.02),
}


class CollapseGuard:
    def __init__(self, config: GuardConfig, updates_per_step: int, gradient_fades: bool = False) -> None:
        """DPO's gradient fades as pairs are learnt, and one hard pair brings it back. That is no collapse."""
        self.config = config
        self._gradient_fades = gradient_fades
        self.rollbacks = 0
        self._updates = updates_per_step
        self._history: dict[str, deque[float]] = {
            name: deque(maxlen=config.window * self._updates) for name in config.watch
        }
        self._healthy_steps: set[int] = set()
        self._skipped_steps = 0
        self._events: list[dict[str, Any]] = []
        self._worst_deviation = 0.0
        self._tripped: set[str] = set()

    def check(self, step: int, metrics: Metrics) -> GuardAction:
        """Decide on an update from its metrics, before it is applied."""
        action = self.config.action
        values = self._values(metrics)
        tripped = set()
        for name, value in values.items():
            deviation = self._deviation(name, value)
            self._worst_deviation = max(self._worst_deviation, deviation)
            if deviation > 1:
                tripped.add(name)
                self._record_event(step, name, value)
        self._tripped = tripped
        # A warning changes nothing, so the run's new level becomes its history.
        if not tripped or action == "warn":
            for name, value in values.items():
                if math.isfinite(value):
                    self._history[name].append(_log_value(name, value))
            return "apply"
        return action

    def end_step(self, step: int) -> list[dict[str, Any]]:
        """Returns an event for each metric that tripped the guard in this step."""
        if self._worst_deviation <= _HEALTHY_DEVIATION:
            self._healthy_steps.add(step)
        self._skipped_steps = self._skipped_steps + 1 if self._events and self.config.action == "skip" else 0
        events = self._events
        self._events = []
        self._worst_deviation = 0.0
        return events

    @property
    def rolls_back(self) -> bool:
        return self.config.action == "rollback"

    def stop_if_stuck(self) -> None:
        limit = self.config.max_actions
        if self._skipped_steps > limit:
            raise TrainingError(f"the guard has skipped updates in more than guard.max_actions={limit} steps in a row")

    def healthy(self, steps: list[int]) -> list[int]:
        """The checkpoints that are safe to go back to. Metrics precede an update, so the next step's show that."""
        return [step for step in steps if step == 0 or step + 1 in self._healthy_steps]

    def state(self) -> State:
        history = {name: list(values) for name, values in self._history.items()}
        counts = {"skipped_steps": self._skipped_steps, "rollbacks": self.rollbacks}
        return {"history": history, "calm_steps": sorted(self._healthy_steps), **counts}

    def restore(self, state: State) -> None:
        self.restore_history(state)
        self._healthy_steps = set(state["calm_steps"])
        self._skipped_steps = state["skipped_steps"]
        self.rollbacks = state["rollbacks"]

    def restore_history(self, state: State) -> None:
        for name, values in self._history.items():
            values.clear()
            values.extend(state["history"].get(name, []))

    def forget_history(self) -> None:
        self.restore_history({"history": {}})

    def _values(self, metrics: Metrics) -> dict[str, float]:
        found = {name: metrics[_WATCHED[name].metric] for name in self._history if _WATCHED[name].metric in metrics}
        if "disagreement" in found:
            found["disagreement"] = 1 - found["disagreement"]
        if found.get("grad_norm") == 0:  # All rewards tied, which says nothing of the model's health.
            del found["grad_norm"]
        if self._gradient_fades and "grad_norm" in found and self._history["grad_norm"]:
            # The history is made of these values, so none is below that of the first update.
            found["grad_norm"] = max(found["grad_norm"], math.exp(min(self._history["grad_norm"])))
        return {name: value if math.isfinite(value) else math.inf for name, value in found.items()}

    def _deviation(self, name: str, value: float) -> float:
        """The distance from the usual value, on a log scale, as a share of the distance that trips."""
        history = self._history[name]
        watched = _WATCHED[name]
        if math.isinf(value):
            return math.inf
        if value < watched.harmless or len(history) < self.config.min_history * self._updates:
            return 0.0
        usual = median(history)
        limit = max(math.log(watched.factor), _DEVIATIONS * median(abs(each - usual) for each in history))
        distance = _log_value(name, value) - usual
        return (abs(distance) if watched.either_way else distance) / (limit * self.config.tolerance)

    def _record_event(self, step: int, name: str, value: float) -> None:
        action = self.config.action
        usual = math.exp(median(self._history[name] or [math.nan]))
        self._events.append({"step": step, "figure": name, "value": value, "usual": usual, "action": action})
        if action != "warn" or name not in self._tripped:
            outcome = {"warn": "", "skip": " The update is skipped.", "rollback": " The run rolls back."}[action]
            _log.warning(
                "Collapse guard, step %d: %s is %.3g, against a usual %.3g.%s", step, name, value, usual, outcome
            )


def _log_value(name: str, value: float) -> float:
    return math.log(max(value, _WATCHED[name].floor))
