"""Which groups are worth training on."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from megatron_rl.checkpoints.state import State
from megatron_rl.config import Config
from megatron_rl.utils import plugins
from rollout.types import Sample

# RLPR's schedule: steps 6 to 10 set the running mean, and filtering begins after them.
_FIRST_MEASURED = 6
_LAST_MEASURED = 10
_DECAY = 0.99

type Groups = Sequence[Sequence[Sample]]


class GroupFilter:
    def __init__(self, config: Config) -> None:
        self._kind = config.method.filter
        self._beta = config.algorithm.std_beta
        self._steps = 0
        self._usual_std = 0.0

    @property
    def _threshold(self) -> float:
        return self._beta * self._usual_std if self._steps >= _LAST_MEASURED else 0.0

    def passes(self, group: Sequence[Sample]) -> bool:
        if self._kind == "std":
            return _std(group) >= self._threshold
        rewards = [sample.main_reward if self._kind == "outcome" else sample.reward for sample in group]
        if ":" in self._kind:
            return bool(plugins.call(self._kind, rewards, responses=lambda: [sample.text for sample in group]))
        return self._kind == "none" or len(set(rewards)) > 1

    def observe(self, groups: Groups) -> dict[str, float]:
        """Takes all of a step's groups, dropped ones too, and returns its metrics."""
        if self._kind != "std":
            right, wrong = _shares(groups)
            return {} if self._kind == "none" else {"filter/all_right": right, "filter/all_wrong": wrong}
        std = fmean(map(_std, groups))
        threshold = self._threshold
        self._steps += 1
        if self._steps > _LAST_MEASURED:
            self._usual_std = _DECAY * self._usual_std + (1 - _DECAY) * std
        elif self._steps >= _FIRST_MEASURED:
            self._usual_std += std / (_LAST_MEASURED - _FIRST_MEASURED + 1)
        return {"filter/std": std, "filter/threshold": threshold}

    def describe(self, dropped: Groups) -> str:
        shares = "{:.0%} all right, {:.0%} all wrong".format(*_shares(dropped))
        cause = f"their rewards' deviation is below {self._threshold:.3g}" if self._kind == "std" else shares
        return f"algorithm.filter dropped {len(dropped)} groups in one step: {cause}"

    def state(self) -> State:
        return {"steps": self._steps, "usual_std": self._usual_std}

    def restore(self, state: State) -> None:
        self._steps = state["steps"]
        self._usual_std = state["usual_std"]


def _shares(groups: Groups) -> tuple[float, float]:
    right = [[sample.main_reward >= 1 for sample in group] for group in groups]
    return fmean(map(all, right)), fmean(not any(each) for each in right)


def _std(group: Sequence[Sample]) -> float:
    return float(np.std([sample.reward for sample in group], ddof=1)) if len(group) > 1 else 0.0
