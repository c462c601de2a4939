"""Finds out from a run's graded responses why its rewards cannot teach it anything."""

import textwrap
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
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
# Another field holds the real answers if responses match this many of its values, and match it this many times as often
# as they would by chance, and as they match the reference beyond chance.
_MATCHED_VALUES = 5
_TIMES_CHANCE = 4
_TIMES_REFERENCE = 2
_EARLIER_ROWS = 16
_QUOTED_CHARACTERS = 60

type Groups = Sequence[Sequence[Sample]]


class Finding(NamedTuple):
    """Something that is wrong with a run."""

    cause: str
    """A short name, under which the run folder records it."""
    message: str


@dataclass
class _Matches:
    """How often one field of the rows holds the final answer of a response that was graded wrong."""

    responses: int = 0
    values: set[str] = field(default_factory=set)
    """The first few answers that it held."""
    by_chance: float = 0.0
    """The matches that the responses would have had with other rows' values of this field."""


@dataclass
class _AnswerCounts:
    """How the responses compare with the references that one field of the rows holds."""

    example: tuple[Problem, Sample]
    responses: int = 0
    answered: int = 0
    right: int = 0
    right_by_chance: float = 0.0
    """How many would have been right against other rows' references."""
    matches: dict[str, _Matches] = field(default_factory=lambda: defaultdict(_Matches))
    """By the name of each other field."""
    is_explained: bool = False
    """Whether another field has been found to hold the answers."""
    _earlier_rows: deque[dict[str, str]] = field(default_factory=lambda: deque(maxlen=_EARLIER_ROWS))
    _earlier_references: deque[str] = field(default_factory=lambda: deque(maxlen=_EARLIER_ROWS))

    def add(self, problem: Problem, group: Sequence[Sample]) -> None:
        row = {name: final_result(as_text(value)) for name, value in problem.row.items()}
        wrong_answers = Counter[str]()
        for sample in group:
            self.responses += 1
            self.right += sample.main_reward >= 1
            if sample.extracted:
                self.answered += 1
                self.example = problem, sample
                wrong_answers[sample.extracted] += sample.main_reward < 1
        for name, value in row.items():
            matches = self.matches[name]
            matches.responses += wrong_answers[value]
            if wrong_answers[value] and len(matches.values) < _MATCHED_VALUES:
                matches.values.add(value)
            matches.by_chance += fmean([wrong_answers[other.get(name, "")] for other in self._earlier_rows] or [0])
        answers = Counter(sample.extracted for sample in group)
        self.right_by_chance += fmean([answers[other] for other in self._earlier_references] or [0])
        self._earlier_rows.append(row)
        self._earlier_references.append(problem.answers[0])


class _TiedStep(NamedTuple):
    """A step in which the main reward told no response from the others in its group."""

    rewards: set[float]
    responses: int
    has_only_copies: bool
    has_advantage: bool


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
        """`problems` is by group number. Shaping, a critic or a batch-wide baseline can give advantages to ties."""
        samples = list(chain.from_iterable(groups))
        self._steps += 1
        self._responses += len(samples)
        self._truncated.append((sum(sample.truncated for sample in samples), len(samples)))
        rewards = {sample.main_reward for sample in samples}
        groups_tie = all(len({sample.main_reward for sample in group}) == 1 for group in groups)
        if groups_tie and (not has_advantage or len(rewards) == 1 < len(samples)):
            copies = all(len({sample.response_ids.tobytes() for sample in group}) == 1 for group in groups)
            self._tied = [*self._tied[1 - _ENOUGH_STEPS :], _TiedStep(rewards, len(samples), copies, has_advantage)]
        else:
            self._tied.clear()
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
    right_by_skill = counts.right - counts.right_by_chance
    for other, matches in counts.matches.items():
        needed = max(_TIMES_CHANCE * matches.by_chance, _TIMES_REFERENCE * right_by_skill)
        if len(matches.values) >= _MATCHED_VALUES and matches.responses > needed:
            return (
                f"The answer field looks wrong. Of {counts.responses} responses, {counts.right} match the reference "
                f"in the field {name}, but {matches.responses} match the field {other}. Set data.answer_field={other}."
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
    for other, matches in counts.matches.items():
        if matches.responses >= counts.responses / 2:
            return f"{message} {matches.responses} of the responses match the field {other}."
    if counts.answered < counts.responses / 2:
        return f"{message} Most responses have no final answer, so data.instruction could ask for one in \\boxed{{}}."
    return f"{message} Otherwise the problems are too hard for this model."


def _tied_rewards(steps: Sequence[_TiedStep]) -> str:
    rewards = set.union(*(step.rewards for step in steps))
    responses = sum(step.responses for step in steps)
    if rewards == {1}:
        reason = f"All {responses} responses got a reward of 1: the problems are too easy, or the reward pays anything."
    elif all(step.has_only_copies for step in steps):
        reason = "A group's responses are all the same. Raise rollout.group_size or rollout.temperature."
    elif len(rewards) == 1:
        reason = f"All {responses} responses got a reward of {rewards.pop():g}. Try the reward with megatron-rl score."
    else:
        reason = "The reward differs between prompts, but never between the responses to one prompt."
    duration = "1 step" if len(steps) == 1 else f"{len(steps)} steps"
    outcome = ", so the rewards teach nothing"
    if any(step.has_advantage for step in steps):
        outcome = " under the main reward, so only shaping or a critic moves the model"
    return f"For {duration} every group's rewards have tied{outcome}. {reason}"


def _quoted(text: str) -> str:
    return '"' + (textwrap.shorten(text, _QUOTED_CHARACTERS, placeholder="...") or text) + '"'
