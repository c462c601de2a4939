"""The configured reward: the math reward, or a function from the user's file."""

import copy
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_rl.config.schema import RewardConfig
from megatron_rl.data.problems import Problem
from megatron_rl.errors import ConfigError, DataError, TrainingError
from megatron_rl.rewards.math_answers import math_reward

type RewardFunction = Callable[[str, dict[str, Any]], float]


class Grader:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._function = None if config.name in ("auto", "math") else _load_function(config.name)

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuse rows that the math reward would grade as always wrong."""
        remedy = "Name the answer in data.answer_field, or grade with reward.name=FILE.py:FUNCTION"
        for problem in problems if self._function is None else ():
            if not problem.answers:
                raise DataError(f"{problem.place}: no answer as text or a number in {', '.join(problem.row)}. {remedy}")
            if self._config.name == "auto" and problem.row.get("choices"):
                raise DataError(f"{problem.place}: the math reward cannot grade multiple-choice rows. {remedy}")

    def grade(self, response: str, problem: Problem, truncated: bool) -> float:
        if truncated and self._config.truncated is not None:
            return self._config.truncated
        if self._function is None:
            return math_reward(response, problem.answers)
        culprit = f"{problem.place}: the reward function {self._config.name}"
        try:
            reward = self._function(response, copy.deepcopy(problem.row))
        except (Exception, SystemExit) as error:
            raise TrainingError(f"{culprit} raised {_summary(error)}") from error
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(reward):
                return float(reward)
        raise TrainingError(f"{culprit} returned {reward!r}, which is not a finite number")


def _load_function(reference: str) -> RewardFunction:
    file, _, name = reference.rpartition(":")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"user_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"reward.name: there is no file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # So that it can import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"reward.name: importing {path} raised {_summary(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise ConfigError(f"reward.name: {path} has no function {name}. It defines: {', '.join(defined) or 'none'}")
    return function


def _summary(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" (at {frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
