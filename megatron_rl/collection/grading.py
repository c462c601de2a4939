"""Turns the pool's complete groups into graded samples."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from megatron_rl.data.prompts import Prompt, PromptStream
from megatron_rl.rewards.graders import Graders, outcome
from megatron_rl.rewards.rubric import Marks, Probability, Response, Rubric
from megatron_rl.task import as_response
from rollout.pool import Group
from rollout.types import Sample

type Measure = Callable[[Sequence[tuple[Prompt, str]]], list[Probability]]


class _Marking(NamedTuple):
    prompt: Prompt
    responses: list[Response]
    marks: Future[list[Marks]]


@dataclass
class Grading:
    prompts: PromptStream
    graders: Graders
    rubric: Rubric
    measure: Measure | None = None
    """For RLPR."""
    _marking: dict[int, _Marking] = field(default_factory=dict)

    def start(self, group: Group) -> None:
        """Returns at once. A group is marked only once."""
        if group.number not in self._marking:
            # The group's own ids, which after a resume may hold an earlier date than the template now gives.
            prompt = Prompt(self.prompts.problem(group.number), group.prompt_ids)
            responses = [as_response(each, self.prompts.tokenizer) for each in group.responses]
            marks = self.graders.start(self.rubric, prompt.problem, responses)
            self._marking[group.number] = _Marking(prompt, responses, marks)

    def finish(self, groups: Sequence[Group], attend: Callable[[], None]) -> list[list[Sample]]:
        for group in groups:
            self.start(group)
        markings = [self._marking[group.number] for group in groups]
        measured = [each for each in markings if "rlpr" in self.rubric.weights(each.prompt.problem)]
        texts = [(each.prompt, response.text) for each in measured for response in each.responses]
        chances = iter(self.measure(texts) if self.measure and texts else [])
        graded, among = [], sum(len(group.responses) for group in groups)
        for group, (prompt, responses, marks) in zip(groups, markings, strict=True):
            own = list(islice(chances, len(responses))) if "rlpr" in self.rubric.weights(prompt.problem) else []
            grades = self.rubric.grades(prompt.problem, responses, outcome(marks, attend), own)
            self.graders.tally(grades, among)
            members = zip(group.responses, group.versions, responses, grades, strict=True)
            graded.append(
                [
                    Sample(
                        *(group.number, group.prompt_ids, made.ids, grade.reward, made.logprobs, made.truncated),
                        *(response.text, made.routes, versions, grade.parts, bool(grade.error)),
                    )
                    for made, versions, response, grade in members
                ]
            )
        return graded

    def forget(self, number: int) -> None:
        if marking := self._marking.pop(number, None):
            marking.marks.cancel()
