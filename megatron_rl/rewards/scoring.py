"""Computes one grader's score for one response. This runs in a worker process, since any grader might hang."""

import math
from contextlib import suppress
from typing import Any, NamedTuple, Self

from megatron_rl.config import Config
from megatron_rl.config.reward import EnvironmentConfig, RewardConfig, SandboxConfig
from megatron_rl.data.gym import gym_reward
from megatron_rl.data.markup import after_thinking
from megatron_rl.data.problems import Problem
from megatron_rl.environments.stepping import EnvironmentStep, Turns, advance
from megatron_rl.rewards.math_answers import final_answer
from megatron_rl.rewards.math_equality import answer_key, same_answer
from megatron_rl.rewards.programs import code_reward
from megatron_rl.rewards.science import final_choice, numeric_reward
from megatron_rl.sandbox.sandbox import check_sandbox
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import GraderError
from moe.errors import InputError


class Score(NamedTuple):
    """What one grader gives one response."""

    value: float
    answer: str | None = None
    """The final answer, in a form fit for counting votes."""
    error: str | None = None
    """Set if the grader failed, which says nothing about the response."""
    token_rewards: list[float] | None = None
    """The score split over the sampled tokens, if the grader gave it that way."""
    environment_step: EnvironmentStep | None = None
    """What the environment returned, if the job was to reset or step one."""
    extracted: str | None = None
    """The final answer or the program that the grader found in the response, as the response wrote it."""
    reason: str | None = None
    """Why the response got this score, in a few words."""


class GraderJob(NamedTuple):
    """One piece of work for a grader process."""

    grader: str
    response: str = ""
    problem: Problem | None = None
    """Without a problem, the job is to check that the grader can work."""
    votes: bool = False
    """Whether to return the final answer too, for majority voting."""
    tokens: list[str] | None = None
    """Each sampled token's text, for a reward function that asks for it."""
    turns: Turns | None = None
    """If set, the job is to reset or step the environment."""


class GraderConfig(NamedTuple):
    """The config sections that grader processes need."""

    reward: RewardConfig
    sandbox: SandboxConfig
    environment: EnvironmentConfig

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.reward, config.sandbox, config.environment)


def score(job: GraderJob, config: GraderConfig) -> Score:
    """Runs the job. A grader's failure comes back as the score's `error`."""
    try:
        return _score(job, job.problem, config) if job.problem else _prepare(job.grader, config)
    except (GraderError, InputError) as error:
        return Score(0.0, error=str(error))
    except (Exception, SystemExit) as error:
        return Score(0.0, error=f"it raised {plugins.summary(error)}")


def math_reward(response: str, references: list[str]) -> float:
    answer = final_answer(response)
    return float(answer is not None and any(same_answer(reference, answer) for reference in references))


def _prepare(grader: str, config: GraderConfig) -> Score:
    """Loads the grader's code or tries its sandbox, and raises if that fails."""
    name = (config.environment.name or "") if grader == "environment" else grader
    if name in ("code", "python"):
        check_sandbox(config.sandbox)
    elif ":" in name:
        plugins.load(name)
    return Score(0.0)


def _score(job: GraderJob, problem: Problem, config: GraderConfig) -> Score:
    grader = job.grader
    response = job.response
    if job.turns:
        environment_step = advance(job.turns, problem, config.environment, config.sandbox)
        return Score(environment_step.reward, environment_step=environment_step)
    if grader == "gym":
        return Score(gym_reward(after_thinking(response) or "", problem.row))
    if grader == "code":
        assert problem.tests
        return Score(code_reward(response, problem.tests, config.sandbox))
    if grader == "choice" or (grader == "majority" and problem.choices):
        letter = final_choice(response, problem.choices)
        return Score(float(letter in problem.answers), letter, extracted=letter)
    if grader in ("math", "numeric", "majority"):
        answer = final_answer(response)
        if grader == "numeric":
            value = numeric_reward(response, problem.answers, config.reward.tolerance)
        else:
            value = math_reward(response, problem.answers)
        vote = answer_key(answer) if answer and (job.votes or grader == "majority") else None
        return Score(value, vote, extracted=answer)
    function = plugins.load(grader)
    extras = plugins.offered(function, tokens=lambda: _tokens(job))
    return _as_score(function(response, problem.row, **extras), job)


def _tokens(job: GraderJob) -> list[str]:
    if job.tokens is None:
        raise GraderError("it asks for tokens, which needs model.path")
    return job.tokens


def _as_score(reward: Any, job: GraderJob) -> Score:
    """Converts what a user's reward function returned: a number, or one number for each token."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        values = reward.tolist() if hasattr(reward, "tolist") else reward
        if not isinstance(values, list | tuple):
            if math.isfinite(values):
                return Score(float(values))
        elif all(map(math.isfinite, values)) and len(values) == len(job.tokens or values):
            return Score(float(sum(values)), token_rewards=[float(value) for value in values])
    raise GraderError(f"it returned {reward!r:.200}, which is not a finite number, nor a list of one for each token")
