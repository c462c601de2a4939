"""Finds out from a run's graded responses why its rewards cannot teach it anything."""

import textwrap
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from megatron_rl.data.fields import as_text
from megatron_rl.data.problems import Problem, final_result
from moe.errors import first_few
from rollout.types import Sample

_ENOUGH_STEPS = 5
_ENOUGH_RESPONSES = 512
_NEARLY_ALL = 0.9
_FEWEST_COMPARED = 32
_COMPARE_WITH_REFERENCE = {"math", "numeric", "choice"}
# Another field counts as the real answer if it matches this share of the responses, and this many times as often.
_MATCHED_SHARE = 0.2
_MATCHED_FACTOR = 3
_QUOTED_CHARACTERS = 60

type Groups = Sequence[Sequence[Sample]]


class Finding(NamedTuple):
    """Something that is wrong with a run."""

    cause: str
    """A short name, under which the run folder records it."""
    message: str


@dataclass
class _AnswerCounts:
    """How the responses compare with the references that one field of the rows holds."""

    example: tuple[Problem, Sample]
    responses: int = 0
    answered: int = 0
    right: int = 0
    matches: Counter[str] = field(default_factory=Counter)
    """For each other field, the wrong responses whose final answer it holds."""
    is_explained: bool = False
    """Whether another field has been found to hold the answers."""

    def add(self, problem: Problem, group: Sequence[Sample]) -> None:
        others = {name: final_result(as_text(value)) for name, value in problem.row.items()}
        for sample in group:
            self.responses += 1
            self.right += sample.main_reward >= 1
            if sample.extracted:
                self.answered += 1
                self.example = problem, sample
                if sample.main_reward < 1:
                    self.matches.update(name for name, text in others.items() if text == sample.extracted)


class _TiedStep(NamedTuple):
    """A step in which no response had an advantage."""

    rewards: set[float]
    responses: int
    has_only_copies: bool


class Diagnosis:
    """Sees each step's groups. It names a cause as soon as it has seen enough, or else when the run ends."""

    def __init__(self, max_new_tokens: int) -> None:
        self._max_new_tokens = max_new_tokens
        self._steps = 0
        self._responses = 0
        self._truncated: deque[tuple[int, int]] = deque(maxlen=_ENOUGH_STEPS)
        """For each recent step, the responses that were cut off, and all its responses."""
        self._tied: list[_TiedStep] = []
        """The latest steps, as far back as all have tied."""
        self._answers: dict[str, _AnswerCounts] = {}
        """By the name of the answer's field."""

    def observe(self, groups: Groups, problems: Mapping[int, Problem], has_advantage: bool) -> None:
        """`problems` is by group number. A critic or a batch-wide baseline can give an advantage in spite of ties."""
        samples = list(chain.from_iterable(groups))
        self._steps += 1
        self._responses += len(samples)
        self._truncated.append((sum(sample.truncated for sample in samples), len(samples)))
        if has_advantage or any(len({sample.reward for sample in group}) > 1 for group in groups):
            self._tied.clear()
        else:
            copies = all(len({sample.response_ids.tobytes() for sample in group}) == 1 for group in groups)
            step = _TiedStep({sample.reward for sample in samples}, len(samples), copies)
            self._tied = [*self._tied[1 - _ENOUGH_STEPS :], step]
        for group in groups:
            problem = problems.get(group[0].group)
            compared = [each for each in group if _main_grader(each) in _COMPARE_WITH_REFERENCE and not each.failed]
            if problem and problem.answers and compared:
                counts = self._answers.setdefault(problem.answer_field, _AnswerCounts((problem, compared[0])))
                counts.add(problem, compared)

    def findings(self, run_has_ended: bool) -> Iterator[Finding]:
        def is_enough(steps: int, responses: int) -> bool:
            # A run that ends early is judged on what there is, if that covers all of it.
            return steps >= _ENOUGH_STEPS or responses >= _ENOUGH_RESPONSES or (run_has_ended and steps == self._steps)

        if not self._steps:
            return
        truncated, responses = map(sum, zip(*self._truncated, strict=True))
        if truncated >= _NEARLY_ALL * responses and is_enough(len(self._truncated), responses):
            yield Finding(
                "truncated",
                f"{truncated / responses:.0%} of the responses are cut off at rollout.max_new_tokens="
                f"{self._max_new_tokens}, so they may never reach their answer. Raise it. If they go on past their "
                "answer, set rollout.stop or rollout.stop_token_ids.",
            )
        for name, counts in self._answers.items():
            # If nearly all responses were cut off and not graded, the few others say nothing about the field.
            is_telling = counts.responses >= min(_FEWEST_COMPARED, self._responses / 2)
            if message := _better_field(name, counts):
                counts.is_explained = True
                yield Finding("answer_field", message)
            elif not (counts.right or counts.is_explained) and is_telling and is_enough(self._steps, counts.responses):
                yield Finding("no_right_answer", _none_right(name, counts))
        if self._tied and is_enough(len(self._tied), sum(step.responses for step in self._tied)):
            yield Finding("tied_rewards", _tied_rewards(self._tied))


def _main_grader(sample: Sample) -> str | None:
    return next(iter(sample.parts), None)


def _better_field(name: str, counts: _AnswerCounts) -> str | None:
    """Says so if the responses' final answers agree with another field far more often than with the reference."""
    for other, matched in counts.matches.most_common(1):
        if matched > _MATCHED_FACTOR * max(1, counts.right) and matched >= _MATCHED_SHARE * counts.responses:
            return (
                f"The answer field looks wrong. Of {counts.responses} responses, {counts.right} match the reference "
                f"in the field {name}, but {matched} match the field {other}. Set data.answer_field={other}."
            )
    return None


def _none_right(name: str, counts: _AnswerCounts) -> str:
    problem, sample = counts.example
    message = (
        f"None of {counts.responses} responses matches its reference, which is read from the field {name}. "
        f"{problem.place} expects {_quoted(problem.answers[0])}"
    )
    if sample.extracted:
        message += f", and a response answered {_quoted(sample.extracted)}"
    message += f". If that is the wrong field, set data.answer_field to one of: {first_few(list(problem.row), 10)}."
    if counts.answered < counts.responses / 2:
        return f"{message} Most responses have no final answer, so data.instruction could ask for one in \\boxed{{}}."
    return f"{message} Otherwise the problems are too hard for this model."


def _tied_rewards(steps: Sequence[_TiedStep]) -> str:
    rewards = set.union(*(step.rewards for step in steps))
    if all(step.has_only_copies for step in steps):
        reason = "A group's responses are all the same. Raise rollout.group_size or rollout.temperature."
    elif len(rewards) == 1:
        responses = sum(step.responses for step in steps)
        reason = f"All {responses} responses got a reward of {rewards.pop():g}. Try reward.name with megatron-rl score."
    else:
        reason = "The reward differs between prompts, but never between the responses to one prompt."
    duration = "1 step" if len(steps) == 1 else f"{len(steps)} steps"
    return f"For {duration} every group's rewards have tied, so the rewards teach nothing. {reason}"


def _quoted(text: str) -> str:
    return '"' + (textwrap.shorten(text, _QUOTED_CHARACTERS, placeholder="...") or text) + '"'
