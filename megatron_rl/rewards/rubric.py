"""Which graders a problem gets, and how their marks add up to rewards."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from string import ascii_uppercase
from typing import NamedTuple

from megatron_rl.config import Config
from megatron_rl.config.reward import SELF_REWARDS, VERIFIERS
from megatron_rl.data.fields import FieldError
from megatron_rl.data.problems import Problem
from megatron_rl.rewards.scoring import Score
from megatron_rl.rewards.shaping import format_reward, overlong_penalty, repetition_penalty

_OVERLONG_SHARE = 0.2

type Scores = dict[str, Score]
"""One response's, by grader."""


class Response(NamedTuple):
    text: str
    tokens: int = 0
    truncated: bool = False
    pieces: list[str] | None = None
    """Each sampled token's text."""
    earned: Score = Score(0.0)
    """From the environment."""
    transcript: str | None = None


class Probability(NamedTuple):
    """RLPR's: of the reference after the response's reasoning, and after none."""

    with_reasoning: float
    baseline: float


@dataclass(frozen=True)
class Reward:
    reward: float
    parts: dict[str, float] = field(default_factory=dict)
    """Before their weights."""
    answer: str | None = None
    error: str | None = None
    outcome: float | None = None
    """The main grader's part."""
    dense: list[float] | None = None
    """The part of the reward that is tied to each sampled token."""


class Rubric:
    """Evaluation asks only whether a response is right, so it has no shaping and no rewards from the model itself."""

    def __init__(self, config: Config, evaluating: bool = False) -> None:
        self._config = config
        self._reward = config.reward
        self.evaluating = evaluating
        self._implied = ["environment"] * bool(config.environment.name) + ["overlong"] * config.method.overlong

    def weights(self, problem: Problem, step: int | None = None) -> dict[str, float]:
        """By grader. The first is the main one. Schedules apply if there is a step."""
        reward = self._reward
        main = self._reward.name
        if self.evaluating:
            main = self._config.evaluation.reward or ("auto" if main in SELF_REWARDS else main)
            return {self._settled(main, problem, is_main=True): 1.0}
        weights = {self._settled(main, problem, is_main=True): reward.weight}
        for part in reward.plus:
            name = self._settled(part.name, problem, is_main=False)
            weights[name] = weights.get(name, 0) + part.weight * (step is None or part.applies_in(step))
        for name in self._implied:
            weights.setdefault(name, 1.0)
        return weights

    def check_row(self, problem: Problem) -> list[str]:
        """Refuses rows that a grader would find always wrong."""
        if problem.own_grader not in (None, "auto", *VERIFIERS) and self._reward.name == "auto" and not problem.grader:
            raise FieldError(f"grader is {problem.own_grader}, and should be one of {', '.join(VERIFIERS)}")
        for grader in (graders := list(self.weights(problem))):
            if grader == "code" and problem.tests is None:
                raise FieldError(f"no tests in {', '.join(problem.row)}. Name their field in data.tests_field")
            needs_answer = grader in ("math", "choice", "numeric", "rlpr")
            if (needs_answer or (grader == "judge" and not self._config.judge.instruction)) and not problem.answers:
                raise FieldError(
                    f"no answer as text or a number in {', '.join(problem.row)}, which the {grader} reward needs. "
                    "Name it in data.answer_field, or grade with reward.name=FILE.py:FUNCTION"
                )
            if grader == "numeric" and not re.search(r"\d|\\pi", " ".join(problem.answers)):
                raise FieldError(f"the answer {problem.answers[0]!r} is no number")
            if grader == "gym" and "entry" not in problem.row:
                raise FieldError("the gym reward grades only the problems of a reasoning-gym: source")
            if grader == "environment" and not self._config.environment.name:
                raise FieldError("the environment reward needs environment.name")
            if grader == "choice" and not set(problem.answers) <= set(ascii_uppercase):
                raise FieldError(f"the answer {problem.answers[0]!r} is no letter, and the row has no choices")
        return graders

    def is_fixed(self, response: Response) -> bool:
        return response.truncated and self._reward.truncated is not None

    def shape(self, grader: str, response: Response) -> float:
        limit = self._config.rollout.max_new_tokens
        match grader:
            case "format":
                return format_reward(response.text, self._reward.think_tags)
            case "repetition":
                return repetition_penalty(response.text)
            case "cosine_length":
                return (1 + math.cos(math.pi * min(1, response.tokens / limit))) / 2
            case "length":
                return -response.tokens / limit
        return overlong_penalty(
            response.tokens, limit, self._reward.overlong_buffer or max(1, int(_OVERLONG_SHARE * limit))
        )

    def grades(
        self,
        problem: Problem,
        responses: Sequence[Response],
        scores: Sequence[Scores],
        chances: Sequence[Probability] = (),
        step: int | None = None,
    ) -> list[Reward]:
        """For one prompt's responses. Where a grader failed, its lowest mark among them stands in."""
        weights = self.weights(problem, step)
        label = majority([each["majority"].answer for each in scores if "majority" in each])
        lowest = {
            name: min((each[name].value for each in scores if name in each and not each[name].error), default=0.0)
            for name in weights
        }
        grades = []
        for number, (response, own) in enumerate(zip(responses, scores, strict=True)):
            if self.is_fixed(response):
                fixed = self._reward.truncated or 0.0
                grades.append(Reward(fixed, outcome=fixed if fixed >= 1 else 0.0))
                continue
            parts = {name: lowest[name] if m.error and not self.evaluating else m.value for name, m in own.items()}
            if "majority" in weights:
                parts |= {"majority_truth": parts["majority"]} if problem.answers else {}
                parts["majority"] = float(label is not None and own["majority"].answer == label)
            if "rlpr" in weights:
                parts |= self._rlpr(response.text, chances[number])
            reward = sum(weight * parts[name] for name, weight in weights.items())
            asked = {"environment": response.earned} | own
            errors = (f"{problem.place}: the reward {name} failed: {m.error}" for name, m in asked.items() if m.error)
            answer = next((score.answer for score in own.values() if score.answer), None)
            spread = [[weights[name] * each for each in m.dense] for name, m in own.items() if m.dense and not m.error]
            dense = [*map(math.fsum, zip(*spread, strict=False))] if spread else None
            grades.append(
                Reward(reward, _labelled(parts), answer, next(errors, None), parts[next(iter(weights))], dense)
            )
        return grades

    def _rlpr(self, text: str, chance: Probability) -> dict[str, float]:
        settings = self._reward.rlpr
        form = format_reward(text, self._reward.think_tags)
        gain = max(0.0, chance.with_reasoning - chance.baseline)
        share = settings.format_coef
        reward = (gain if form else -1.0) if share == -1 else (1 - share) * gain + share * form
        penalty = repetition_penalty(text) if settings.repetition_penalty and reward else 0.0
        parts = {"probability": chance.with_reasoning, "gain": gain, "format": form, "repetition": penalty}
        return {"rlpr": reward + penalty} | {f"rlpr_{name}": value for name, value in parts.items()}

    def _settled(self, name: str, problem: Problem, is_main: bool) -> str:
        if name != "auto" and not is_main:
            return name
        rules = (rule.name for rule in self._reward.by_source if fnmatchcase(problem.data_source, rule.match))
        if (name := problem.grader or next(rules, name)) != "auto":
            return name
        if problem.own_grader in VERIFIERS:  # Never a file: data must not choose what runs.
            return str(problem.own_grader)
        if self._config.environment.name and not (problem.tests or problem.answers):
            return "environment"
        return "code" if problem.tests else "choice" if problem.choices else "math"


def majority(answers: Sequence[str | None]) -> str | None:
    """The commonest answer. The first seen wins a tie, and a response without one has no vote."""
    return next((answer for answer, _ in Counter(filter(None, answers)).most_common(1)), None)


def _labelled(parts: Mapping[str, float]) -> dict[str, float]:
    """The user's functions go by their names alone, unless those clash."""
    short = {name: name.rpartition(":")[2] for name in parts}
    clashes = Counter(short.values())
    return {name if clashes[short[name]] > 1 else short[name]: value for name, value in parts.items()}
