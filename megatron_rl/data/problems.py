"""Understands a row: which field is the prompt, and which the answer."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_rl.config.schema import DataConfig
from megatron_rl.data.files import read_rows
from megatron_rl.errors import DataError

_PROMPT_FIELDS = ("prompt", "messages", "question", "problem")
_ANSWER_FIELDS = ("reward_model.ground_truth", "answer", "label", "ground_truth")

type Messages = list[dict[str, str]]


@dataclass(frozen=True, eq=False)
class Problem:
    place: str
    messages: Messages
    answers: list[str]
    """Reference answers, any of which is right. Empty where the row has none."""
    row: dict[str, Any]


def read_problems(sources: Sequence[str], config: DataConfig) -> list[Problem]:
    return [
        Problem(place, _messages(place, row, config), _answers(place, row, config), row)
        for source in sources
        for place, row in read_rows(source)
    ]


def _find(row: dict[str, Any], fields: Sequence[str]) -> tuple[str, Any]:
    """The first of these dotted fields that has a value. Case and stray spaces in names do not matter."""
    for field in fields:
        value: Any = row
        for step in [field] if field in row else field.split("."):
            if not isinstance(value, dict):
                value = None
                break
            value = value.get(step, next((v for key, v in value.items() if key.strip().lower() == step.lower()), None))
        if value is not None:
            return field, value
    return "", None


def _messages(place: str, row: dict[str, Any], config: DataConfig) -> Messages:
    fields = [config.prompt_field] if config.prompt_field else _PROMPT_FIELDS
    field, prompt = _find(row, fields)
    if prompt is None:
        raise DataError(
            f"{place}: no prompt in {' or '.join(fields)}. The row has {', '.join(row) or 'no fields'}; "
            "name the right field in data.prompt_field"
        )
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, list) or not turns or not all(map(_is_turn, turns)):
        raise DataError(f"{place}: {field} must be text, or a list of messages with text in 'role' and 'content'")
    messages = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
    if not messages[-1]["content"].strip():
        raise DataError(f"{place}: {field} is empty")
    if messages[-1]["role"] == "assistant":
        raise DataError(f"{place}: {field} ends with the assistant's reply, which would show the model its answer")
    if config.instruction:
        messages[-1]["content"] += f"\n\n{config.instruction}"
    if config.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return messages


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def _answers(place: str, row: dict[str, Any], config: DataConfig) -> list[str]:
    field, answer = _find(row, [config.answer_field] if config.answer_field else _ANSWER_FIELDS)
    if answer is None and config.answer_field:
        raise DataError(f"{place}: data.answer_field is {config.answer_field}, but the row has {', '.join(row)}")
    # verl's files hold lists of answers as JSON text. An interval such as [1, 2] has no quotes, and stays as it is.
    if isinstance(answer, str) and answer.startswith('["') and field.endswith("ground_truth"):
        try:
            answer = json.loads(answer)
        except ValueError:
            raise DataError(f"{place}: {field} starts like a JSON list but is not one") from None
    texts = map(_answer_text, answer if isinstance(answer, list) else [answer])
    return [text for text in texts if text]


def _answer_text(answer: Any) -> str:
    if isinstance(answer, str):  # GSM8K puts the result after its working.
        return answer.rpartition("####")[2].strip()
    if isinstance(answer, int | float | Decimal) and not isinstance(answer, bool) and math.isfinite(answer):
        return format(Decimal(str(answer)), "f")
    return ""
