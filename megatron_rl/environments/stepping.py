"""Resets or steps an environment, in a grader's process. Between turns it travels as a pickle, in memory only."""

import math
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from megatron_rl.config import Config
from megatron_rl.data.problems import Problem
from megatron_rl.environments.python_tool import PythonTool
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import GraderError


class Turns(NamedTuple):
    seed: int
    responses: list[str]
    """Empty, to ask for the opening."""
    state: bytes | None = None
    """From before the last response. Without it, the environment is reset and the earlier ones are played again."""


class Stepped(NamedTuple):
    text: str | None
    reward: float = 0.0
    state: bytes | None = None
    opening: str | None = None
    """If it had to be reset first, the prompt that this gave."""


def advance(turns: Turns, problem: Problem, config: Config) -> Stepped:
    name = config.environment.name
    responses = turns.responses
    assert name
    kind = None if name == "python" else plugins.load(name)  # Also before a pickle names its class.
    opening = None
    if turns.state:
        environment = pickle.loads(turns.state)
        responses = responses[-1:]
    else:
        environment = kind() if kind else PythonTool(config.sandbox, problem.messages[-1]["content"])
        with _seeded(turns.seed):
            opening = environment.reset(problem.row, **plugins.offered(environment.reset, seed=lambda: turns.seed))
        if not isinstance(opening, str | None):
            raise GraderError(f"reset returned {opening!r:.200}, and should return the prompt's text or None")
        if not responses:
            return Stepped(opening)
    observation, reward, done = [_checked(environment.step(response)) for response in responses][-1]
    return (
        Stepped(None, reward, None, opening) if done else Stepped(observation, reward, _pickled(environment), opening)
    )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Every reset for one prompt must give the same problem, also where it draws from a global generator."""
    generators: list[Any] = [random, *([sys.modules["numpy"].random] if "numpy" in sys.modules else [])]
    for generator in generators:
        generator.seed(seed)
    try:
        yield
    finally:
        for generator in generators:
            generator.seed()


def _checked(result: Any) -> tuple[str | None, float, bool]:
    try:
        observation, reward, done = result
        if math.isfinite(reward) and (done or isinstance(observation, str)):
            return observation, float(reward), bool(done)
    except (TypeError, ValueError):
        pass
    raise GraderError(f"step returned {result!r:.200}, and should return (text, a finite reward, done)")


def _pickled(environment: Any) -> bytes | None:
    try:
        return pickle.dumps(environment)
    except Exception:  # Objects refuse in many ways.
        return None
