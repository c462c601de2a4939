"""One grader's mark for one response. This runs in a worker process, since any of them might hang."""

import math
from contextlib import suppress
from typing import NamedTuple

from megatron_rl import plugins
from megatron_rl.config import Config
from megatron_rl.data.problems import Problem
from megatron_rl.errors import GraderError
from megatron_rl.rewards.math_answers import final_answer
from megatron_rl.rewards.math_equality import answer_key, same_answer
from megatron_rl.rewards.programs import code_reward
from megatron_rl.rewards.sandbox import try_out
from megatron_rl.rewards.science import final_choice, numeric_reward
from moe.errors import InputError


class Mark(NamedTuple):
    score: float
    answer: str | None = None
    """The final answer, in a form fit for counting votes."""
    error: str | None = None
    """Set if the grader failed, which says nothing about the response."""


class Job(NamedTuple):
    grader: str
    response: str = ""
    problem: Problem | None = None
    """Without one, the job is to check that the grader can work."""
    votes: bool = False


def mark(job: Job, config: Config) -> Mark:
    try:
        return _mark(job, job.problem, config) if job.problem else _prepare(job.grader, config)
    except (GraderError, InputError) as error:
        return Mark(0.0, error=str(error))
    except (Exception, SystemExit) as error:
        return Mark(0.0, error=f"it raised {plugins.summary(error)}")


def math_reward(response: str, references: list[str]) -> float:
    answer = final_answer(response)
    return float(answer is not None and any(same_answer(reference, answer) for reference in references))


def _prepare(grader: str, config: Config) -> Mark:
    if grader == "code":
        try_out(config.sandbox)
    elif ":" in grader:
        plugins.load(grader)
    return Mark(0.0)


def _mark(job: Job, problem: Problem, config: Config) -> Mark:
    grader, response = job.grader, job.response
    if grader == "code":
        assert problem.tests
        return Mark(code_reward(response, problem.tests, config.sandbox))
    if grader == "choice" or (grader == "majority" and problem.choices):
        letter = final_choice(response, problem.choices)
        return Mark(float(letter in problem.answers), letter)
    if grader in ("math", "numeric", "majority"):
        answer, tolerance = final_answer(response), config.reward.tolerance
        is_numeric = grader == "numeric"
        score = (
            numeric_reward(response, problem.answers, tolerance)
            if is_numeric
            else math_reward(response, problem.answers)
        )
        return Mark(score, answer_key(answer) if answer and (job.votes or grader == "majority") else None)
    reward = plugins.load(grader)(response, problem.row)
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(reward):
            return Mark(float(reward))
    raise GraderError(f"it returned {reward!r}, which is not a finite number")
