"""Parses a row of supervised data: a chat, or a prompt and its response."""

from collections.abc import Iterator
from typing import Any

from megatron_rl.config.data import DataConfig, DataSource
from megatron_rl.data.choices import AnswerKey, listed_choices, read_choices, with_choices
from megatron_rl.data.fields import FieldError, Fields, as_text, decoded
from megatron_rl.data.problems import BadRow, Messages, Problem, domain_of, require_text
from megatron_rl.data.sources import read_source

_PROMPT_FIELDS = ("messages", "conversations", "conversation", "prompt", "question", "problem", "instruction")
_RESPONSE_FIELDS = ("response", "completion", "output", "solution", "answer")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool"}


def read_demonstrations(source: DataSource, config: DataConfig) -> Iterator[Problem | BadRow]:
    """Yields each row as a chat that ends with the assistant's reply."""
    for name, rows in read_source(source):
        for place, row in rows:
            try:
                yield demonstration(place, Fields(row), source, config, name)
            except FieldError as error:
                yield BadRow(place, str(error), row)


def demonstration(place: str, fields: Fields, source: DataSource, config: DataConfig, file_name: str) -> Problem:
    messages = _prompt(fields, source.prompt_field or config.prompt_field)
    named = source.response_field or config.response_field
    options, labels = read_choices(fields, config.choices_field)
    question = next((turn for turn in reversed(messages) if turn["role"] == "user"), None)
    if options and question and len(listed_choices(question["content"])) != len(options):
        question["content"] = with_choices(question["content"], options)
    if named or messages[-1]["role"] != "assistant":
        name, response = fields.find([named] if named else _RESPONSE_FIELDS)
        if options and name == "answer":
            response = AnswerKey().letter(name, response, options, labels)
        if name:
            messages += _turns(name, response, "assistant")
    replies = [number for number, turn in enumerate(messages) if turn["role"] == "assistant"]
    if not replies:
        raise FieldError(
            f"no assistant turn, and no response in {named or ' or '.join(_RESPONSE_FIELDS)}. The row has {fields}; "
            "name the right field in data.response_field"
        )
    if replies[0] == 0:
        raise FieldError("the assistant speaks first, with nothing to reply to")
    messages = messages[: replies[-1] + 1]
    if not all(messages[number]["content"].strip() for number in [replies[0] - 1, *replies]):
        raise FieldError("the prompt or a reply is empty")
    messages[-1]["content"] = _with_thinking(messages[-1]["content"], fields)
    require_text("the chat", messages)
    if instruction := config.instruction_for(source):
        messages[replies[-1] - 1]["content"] += f"\n\n{instruction}"
    if messages[0]["role"] != "system" and (system := fields.text("system")):
        messages.insert(0, {"role": "system", "content": system})
    benchmark = source.name or fields.text("data_source") or file_name
    messages = config.with_system_prompt(messages)
    return Problem(place, messages, [], fields.row, benchmark=benchmark, domain=domain_of(fields, source, benchmark))


def _prompt(fields: Fields, named: str | None) -> Messages:
    name, prompt = fields.find([named] if named else _PROMPT_FIELDS)
    if not name:
        raise FieldError(
            f"no prompt in {named or ' or '.join(_PROMPT_FIELDS)}. The row has {fields}; "
            "name the right field in data.prompt_field"
        )
    if name == "instruction" and fields.text("input").strip():  # As in Alpaca.
        prompt = f"{prompt}\n\n{fields.text('input')}"
    return _turns(name, prompt, "user")


def _turns(name: str, value: Any, role: str) -> Messages:
    """Reads a field as a list of messages. Plain text becomes one turn of `role`."""
    turns = decoded(value)
    is_chat = isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)
    if is_chat and (not isinstance(value, str) or all(turn.keys() & {"role", "from"} for turn in turns)):
        return [_turn(name, Fields(turn)) for turn in turns]
    if isinstance(value, list | dict) or name.startswith(("messages", "conversation")):
        raise FieldError(f"{name} must be a list of messages with text in 'role' and 'content'")
    return [{"role": role, "content": as_text(value)}]


def _turn(name: str, turn: Fields) -> dict[str, str]:
    role = turn.text("role", "from").strip().lower()
    content = turn.find(["content", "value"])[1]
    if turn.find(["tool_calls", "function_call"])[1]:
        raise FieldError(f"{name} has a structured tool call. Write it into the turn's text")
    if not role or not isinstance(content, str):
        raise FieldError(f"{name} must be a list of messages with text in 'role' and 'content'")
    return {"role": _ROLES.get(role, role), "content": _with_thinking(content, turn)}


def _with_thinking(reply: str, fields: Fields) -> str:
    """Puts reasoning that has a field of its own before the reply, in think tags."""
    thinking = fields.text(*_THINKING_FIELDS).strip()
    return f"<think>\n{thinking}\n</think>\n\n{reply}" if thinking and "</think>" not in reply else reply
