"""Understands a row: its prompt, its answer, and its options or tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, NamedTuple

from megatron_rl.config.data import DataConfig, DataSource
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
_RESULT_MARK = re.compile(r"####|\nA: (?=.*$)")
# What spreadsheets and pandas leave where there was no value.
_NO_VALUE = re.compile(r"#?N/A|nan|NaN|NULL|#[A-Z/0]+[!?]")

type Messages = list[dict[str, str]]


@dataclass(frozen=True, eq=False)
class Problem:
    place: str
    messages: Messages
    answers: list[str]
    """Reference answers, any of which is right. Letters where there are choices, and empty where the row has none."""
    row: Row
    choices: list[str] = field(default_factory=list)
    tests: CodeTests | None = None
    benchmark: str = ""
    data_source: str = ""
    grader: str | None = None
    """The one that the config names for its source."""
    own_grader: str | None = None
    """The one that the row names."""
    domain: str = ""

    @property
    def answer(self) -> str | list[str] | None:
        """As it is shown."""
        return self.answers if len(self.answers) > 1 else next(iter(self.answers), None)


class BadRow(NamedTuple):
    place: str
    fault: str
    row: Row

    @property
    def message(self) -> str:
        return f"{self.place}: {self.fault}"


def read_problems(source: DataSource, config: DataConfig, need_prompts: bool = True) -> Iterator[Problem | BadRow]:
    for name, rows in read_source(source):
        reader = ProblemReader(source, config, name, need_prompts)
        for place, row in rows:
            try:
                yield reader.problem(place, Fields(row))
            except FieldError as error:
                yield BadRow(place, str(error), row)


def domain_of(fields: Fields, source: DataSource, benchmark: str) -> str:
    return source.domain or fields.text("domain").strip() or fields.text("ability").strip() or benchmark


def require_text(name: str, messages: Messages) -> None:
    try:
        "".join(message["role"] + message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise FieldError(f"{name} holds half of a surrogate pair, which is not text") from None


class EndlessSource:
    def __init__(self, source: DataSource, config: DataConfig) -> None:
        self._task = GymTask(source)
        self._reader = ProblemReader(source, config, self._task.name, need_prompts=True)

    def __getitem__(self, draw: int) -> Problem:
        place, row = self._task.trained_row(draw)
        return self._reader.problem(place, Fields(row))


class ProblemReader:
    """For one file."""

    def __init__(self, source: DataSource, config: DataConfig, name: str, need_prompts: bool) -> None:
        self._source = source
        self._config = config
        self._name = name
        self._need_prompts = need_prompts
        self._answer_key = AnswerKey()

    def problem(self, place: str, fields: Fields) -> Problem:
        tests = read_tests(fields, self._config.tests_field)
        messages = self._messages(fields, tests)
        choices, labels = read_choices(fields, self._config.choices_field) if not tests else ([], [])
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
        origin = self._source.name or data_source or self._name, data_source, self._source.reward
        own_grader = fields.text("grader").strip().lower() or None
        if instruction := self._config.instruction_for(self._source):
            messages[-1]["content"] += f"\n\n{instruction}"
        messages = self._config.with_system_prompt(messages)
        domain = domain_of(fields, self._source, origin[0])
        return Problem(place, messages, answers, fields.row, choices, tests, *origin, own_grader, domain)

    def _messages(self, fields: Fields, tests: CodeTests | None) -> Messages:
        named = self._source.prompt_field or self._config.prompt_field
        names = [named] if named else [*_PROMPT_FIELDS, *["text"] * bool(tests)]
        name, prompt = fields.find(names)
        if prompt is None and not self._need_prompts:
            return [{"role": "user", "content": ""}]
        if prompt is None and (present := next(filter(fields.has, names), None)):
            raise FieldError(f"{present} is empty")
        if prompt is None:
            raise FieldError(
                f"no prompt in {' or '.join(names)}. The row has {fields}; name the right field in data.prompt_field"
            )
        if isinstance(prompt, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", prompt):
            if (prompt := decoded(prompt)) and isinstance(prompt, str):
                raise FieldError(f"{name} starts like a JSON list of messages but is not one")
        elif isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt + _task_details(fields, prompt, tests) * bool(prompt.strip())}]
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
        named = self._source.answer_field or self._config.answer_field
        name, answer = fields.find([named] if named else ANSWER_FIELDS)
        if answer is None and named:
            raise FieldError(f"data.answer_field is {named}, but the row has {fields}")
        if answer in (None, "") and not named and (boxed := boxes(fields.text("solution"))):  # As in MATH.
            return "solution", boxed[-1].content
        return name, answer


def _task_details(fields: Fields, prompt: str, tests: CodeTests | None) -> str:
    """What the tests will call."""
    if tests is None:
        return ""
    if (starter := fields.text("starter_code").strip("\n")) and starter.strip() not in prompt:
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
    texts = map(as_text, answer if isinstance(answer, list) else [answer])
    return [
        result
        for text in texts
        if (result := _RESULT_MARK.split(text.strip())[-1].strip()) and not _NO_VALUE.fullmatch(result)
    ]
