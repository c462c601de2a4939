"""Parses a row into a problem: its prompt, its answer, and its options or tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap
from string import ascii_uppercase
from typing import Any, NamedTuple

from megatron_rl.config.data import DataConfig, DataSource
from megatron_rl.config.fields import as_list
from megatron_rl.data.choices import AnswerKey, listed_choices, read_choices, with_choices
from megatron_rl.data.code_tests import CodeTests, read_tests
from megatron_rl.data.fields import FieldError, Fields, as_text, decoded
from megatron_rl.data.files import Row
from megatron_rl.data.gym import GymTask
from megatron_rl.data.markup import boxes
from megatron_rl.data.sources import read_source

_PROMPT_FIELDS = ("prompt", "messages", "question", "problem")
ANSWER_FIELDS = ("reward_model.ground_truth", "answer", "label", "ground_truth", "answerkey", "final_answer")
# GSM8K puts the result after its working.
_RESULT_SEPARATOR = re.compile(r"####|\nA: (?=.*$)")
# What spreadsheets and pandas leave where there was no value.
_NO_VALUE = re.compile(r"#?N/A|nan|NaN|NULL|#[A-Z/0]+[!?]")

type Messages = list[dict[str, str]]


@dataclass(frozen=True, eq=False)
class Problem:
    """One row as the trainer understands it."""

    place: str
    """The row's file and line, for error messages."""
    messages: Messages
    answers: list[str]
    """Reference answers, any of which is right. Letters where there are choices, and empty where the row has none."""
    row: Row
    choices: list[str] = field(default_factory=list)
    tests: CodeTests | None = None
    benchmark: str = ""
    data_source: str = ""
    grader: str | None = None
    """The grader that the config names for the row's source."""
    row_grader: str | None = None
    """The grader that the row itself names."""
    domain: str = ""
    answer_field: str = ""
    """The field that the answers were read from."""

    @property
    def answer(self) -> str | list[str] | None:
        """The reference as it is shown to the user: one answer, a list of several, or None."""
        return self.answers if len(self.answers) > 1 else next(iter(self.answers), None)


class BadRow(NamedTuple):
    """A row that cannot be used, and why."""

    place: str
    reason: str
    row: Row

    @property
    def message(self) -> str:
        return f"{self.place}: {self.reason}"


def read_problems(source: DataSource, config: DataConfig, need_prompts: bool = True) -> Iterator[Problem | BadRow]:
    for name, rows in read_source(source):
        reader = ProblemReader(source, config, name, need_prompts)
        yield from starmap(reader.parse, rows)


def domain_of(fields: Fields, source: DataSource, benchmark: str) -> str:
    return source.domain or fields.text("domain").strip() or fields.text("ability").strip() or benchmark


def require_text(name: str, messages: Messages) -> None:
    """Refuses messages that cannot be encoded as UTF-8."""
    try:
        "".join(message["role"] + message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise FieldError(f"{name} holds half of a surrogate pair, which is not text") from None


class EndlessSource:
    """A source that generates a new problem for each draw."""

    def __init__(self, source: DataSource, config: DataConfig) -> None:
        self._task = GymTask(source)
        self._reader = ProblemReader(source, config, self._task.name)

    def __getitem__(self, draw: int) -> Problem:
        place, row = self._task.trained_row(draw)
        return self._reader.problem(place, Fields(row))


@dataclass
class ProblemReader:
    """Parses the rows of one file. Earlier rows decide how an ambiguous multiple-choice answer is read."""

    source: DataSource
    config: DataConfig
    file_name: str
    need_prompts: bool = True
    _answer_key: AnswerKey = field(default_factory=AnswerKey)

    def parse(self, place: str, row: Row) -> Problem | BadRow:
        """The row as a problem, or why it cannot be used."""
        try:
            return self.problem(place, Fields(row))
        except FieldError as error:
            return BadRow(place, str(error), row)

    def problem(self, place: str, fields: Fields) -> Problem:
        tests = read_tests(fields, self.config.tests_field)
        messages = self._messages(fields, tests)
        choices, labels = ([], []) if tests else read_choices(fields, self.config.choices_field)
        name, answer = ("", None) if tests else self._answer(fields)
        listed = listed_choices(messages[-1]["content"]) if choices or len(str(answer)) == 1 else []
        if choices:
            answers = [] if answer is None else [self._answer_key.letter(name, answer, choices, labels)]
            if len(listed) != len(choices):
                messages[-1]["content"] = with_choices(messages[-1]["content"], choices)
        else:
            answers = _answers(name, answer)
            choices = listed if answers and answers[0] in list(ascii_uppercase[: len(listed)]) else []
        data_source = fields.text("data_source")
        benchmark = self.source.name or data_source or self.file_name
        if instruction := self.config.instruction_for(self.source):
            messages[-1]["content"] += f"\n\n{instruction}"
        return Problem(
            place,
            self.config.with_system_prompt(messages),
            answers,
            fields.row,
            choices,
            tests,
            benchmark,
            data_source,
            grader=self.source.reward,
            row_grader=fields.text("grader").strip().lower() or None,
            domain=domain_of(fields, self.source, benchmark),
            answer_field=name,
        )

    def _messages(self, fields: Fields, tests: CodeTests | None) -> Messages:
        named = self.source.prompt_field or self.config.prompt_field
        names = [named] if named else list(_PROMPT_FIELDS)
        if tests and not named:
            names.append("text")
        name, prompt = fields.find(names)
        if prompt is None:
            if not self.need_prompts:
                return [{"role": "user", "content": ""}]
            if present := next(filter(fields.has, names), None):
                raise FieldError(f"{present} is empty")
            raise FieldError(
                f"no prompt in {' or '.join(names)}. The row has {fields}; name the right field in data.prompt_field"
            )
        if isinstance(prompt, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", prompt):
            prompt = decoded(prompt)
            if isinstance(prompt, str):
                raise FieldError(f"{name} starts like a JSON list of messages but is not one")
        elif isinstance(prompt, str):
            if tests and prompt.strip():
                prompt += _task_details(fields, prompt, tests)
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list) or not prompt or not all(map(_is_turn, prompt)):
            raise FieldError(f"{name} must be text, or a list of messages with text in 'role' and 'content'")
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
        if not messages[-1]["content"].strip():
            raise FieldError(f"{name} is empty")
        if messages[-1]["role"] == "assistant":
            raise FieldError(
                f"{name} ends with the assistant's reply, which would show the model its answer. "
                "Such rows are for algorithm.name=sft"
            )
        require_text(name, messages)
        return messages

    def _answer(self, fields: Fields) -> tuple[str, Any]:
        named = self.source.answer_field or self.config.answer_field
        name, answer = fields.find([named] if named else ANSWER_FIELDS)
        if answer is None and named:
            raise FieldError(f"data.answer_field is {named}, but the row has {fields}")
        if answer in (None, "") and not named and (boxed := boxes(fields.text("solution"))):  # As in MATH.
            return "solution", boxed[-1].content
        return name, answer


def _task_details(fields: Fields, prompt: str, tests: CodeTests) -> str:
    """Text to append to a coding prompt, so that the model knows what the tests will call."""
    starter = fields.text("starter_code").strip("\n")
    if starter.strip() not in prompt:
        return f"\n\nStart from this code:\n```python\n{starter}\n```"
    if tests.kind == "assert" and fields.find(["test_list"])[0] and tests.cases[0] not in prompt:
        return f"\n\nThe code should pass tests such as:\n{tests.cases[0]}"
    return ""


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def _answers(name: str, answer: Any) -> list[str]:
    # Lists of answers come as text too. An interval such as [1, 2] has no quotes, and stays as it is.
    if isinstance(answer, str) and answer.startswith(('["', "['")):
        answer = decoded(answer)
        if isinstance(answer, str):
            raise FieldError(f"{name} starts like a JSON list but is not one")
    results = (final_result(as_text(each)) for each in as_list(answer))
    return [result for result in results if result and not _NO_VALUE.fullmatch(result)]


def final_result(reference: str) -> str:
    """A reference without the working that comes before its result."""
    return _RESULT_SEPARATOR.split(reference.strip())[-1].strip()
