"""Turns the pool's complete groups into graded samples."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from megatron_rl.data.prompts import Prompt
from megatron_rl.experience.environment_runner import EnvironmentRunner
from megatron_rl.experience.task import as_response
from megatron_rl.rewards.graders import outcome
from megatron_rl.rewards.rubric import Probability, Response, Reward, Rubric, Scores
from rollout.buffer import Group
from rollout.types import Ids, Sample

type Measure = Callable[[Sequence[tuple[Prompt, str]]], list[Probability]]


class _Scoring(NamedTuple):
    prompt: Prompt
    responses: list[Response]
    scores: Future[list[Scores]]


@dataclass
class Grading:
    runner: EnvironmentRunner
    rubric: Rubric
    measure: Measure | None = None
    """For RLPR."""
    _scoring: dict[int, _Scoring] = field(default_factory=dict)

    def prompts(self, numbers: Sequence[int]) -> list[Ids]:
        return self.runner.prompts(numbers)

    def start(self, group: Group) -> None:
        """Returns at once. A group is marked only once."""
        if group.number not in self._scoring:
            # The group's own ids, which after a resume may hold an earlier date than the template now gives.
            prompt = Prompt(self.runner.problem_of(group.number), group.prompt_ids)
            responses = [as_response(each, self.runner.task) for each in group.responses]
            scores = self.runner.graders.start(self.rubric, prompt.problem, responses)
            self._scoring[group.number] = _Scoring(prompt, responses, scores)

    def finish(self, groups: Sequence[Group], step: int, poll_interrupts: Callable[[], None]) -> list[list[Sample]]:
        for group in groups:
            self.start(group)
        scorings = [self._scoring[group.number] for group in groups]
        measured = [each for each in scorings if "rlpr" in self.rubric.weights(each.prompt.problem)]
        texts = [(each.prompt, response.text) for each in measured for response in each.responses]
        chances = iter(self.measure(texts) if self.measure and texts else [])
        graded = []
        among = sum(len(group.responses) for group in groups)
        for group, (prompt, responses, scores) in zip(groups, scorings, strict=True):
            own = list(islice(chances, len(responses))) if "rlpr" in self.rubric.weights(prompt.problem) else []
            grades = self.rubric.grades(prompt.problem, responses, outcome(scores, poll_interrupts), own, step)
            self.runner.graders.tally(grades, among)
            graded.append(
                [_sample(group, prompt.problem.domain, *member) for member in zip(count(), responses, grades)]
            )
        return graded

    def forget(self, number: int) -> None:
        if scoring := self._scoring.pop(number, None):
            scoring.scores.cancel()


def _sample(group: Group, domain: str, member: int, response: Response, grade: Reward) -> Sample:
    made = group.responses[member]
    dense = None if grade.dense is None else np.array(grade.dense, np.float32)
    return Sample(
        *(group.number, group.prompt_ids, made.ids, grade.reward, made.logprobs, made.truncated),
        text=response.transcript or response.text,
        routes=made.routes,
        versions=group.versions[member],
        parts=grade.parts,
        failed=bool(grade.error),
        outcome=grade.outcome,
        sampled=made.sampled,
        token_rewards=dense,
        domain=domain,
    )
