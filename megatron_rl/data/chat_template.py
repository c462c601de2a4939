"""Renders a model's chat template, and finds out what the template writes around a reply."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, meta

from megatron_rl.data.problems import Problem
from megatron_rl.data.turns import Messages
from megatron_rl.utils.errors import ConfigError, DataError
from moe.tokenizer_files import PROBE_CHAT, REPLY

_log = logging.getLogger(__name__)
_THOUGHTS = "<<thoughts>>"
_GIVEN_BY_US = ("messages", "add_generation_prompt")


class ChatTemplate:
    """A tokenizer's chat template, with values for the template's own variables, such as `reasoning_effort`."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        for name in variables:
            if name in _GIVEN_BY_US or name not in _variables_of(tokenizer.get_chat_template()):
                raise ConfigError(
                    f"data.chat_template_kwargs: the model's chat template takes no variable named {name}"
                )
        self._tokenizer = tokenizer
        self._variables = variables
        self._has_warned = False

    def render(self, problems: Sequence[Problem]) -> list[str]:
        """Each problem's messages, followed by the generation prompt."""
        chats = [self._with_accepted_roles(problem) for problem in problems]
        try:
            return list(self._apply(chats, add_generation_prompt=True)) if chats else []
        except (TemplateError, TypeError) as error:
            if len(problems) > 1:  # Render each alone, to name the row at fault.
                return [self.render([problem])[0] for problem in problems]
            raise DataError(f"{problems[0].place}: the model's chat template refuses these messages: {error}") from None

    @cached_property
    def generation_prompt(self) -> str:
        """What the template writes after the user's turn, to prompt a reply."""
        chat = self._probe(PROBE_CHAT[:1])
        return self._prompt[len(chat) :] if chat and self._prompt.startswith(chat) else ""

    @cached_property
    def before_reply(self) -> str:
        """What the template writes between the generation prompt and an earlier reply, such as a space."""
        before, found, _ = self._after_prompt(PROBE_CHAT).partition(REPLY)
        return before if found else ""

    @cached_property
    def around_thoughts(self) -> tuple[str, str] | None:
        """What the template writes from the generation prompt to a reply's thoughts, and from those to its answer."""
        reply = PROBE_CHAT[1] | {"reasoning_content": _THOUGHTS, "thinking": _THOUGHTS}
        before, _, rest = self._after_prompt([PROBE_CHAT[0], reply]).partition(_THOUGHTS)
        between, found, _ = rest.partition(REPLY)
        return (before, between) if found else None

    def _with_accepted_roles(self, problem: Problem) -> Messages:
        """A system message that the template would refuse starts the user's turn, as in Gemma 3's template."""
        chat = problem.messages
        if [turn["role"] for turn in chat[:2]] != ["system", "user"] or not self._refuses_system:
            return chat
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"{problem.place}: the model's chat template refuses a system message, so its text is put before the "
                "user's first message. data.drop_system=true leaves out the rows' system messages instead."
            )
        return [{"role": "user", "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]

    @cached_property
    def _refuses_system(self) -> bool:
        return bool(self._prompt) and not self._probe([{"role": "system", "content": "!"}, PROBE_CHAT[0]])

    @property
    def _prompt(self) -> str:
        """This is not cached, since it may hold today's date."""
        return self._probe(PROBE_CHAT[:1], add_generation_prompt=True)

    def _after_prompt(self, chat: Messages) -> str:
        """What follows the first turn's generation prompt, or "" if the template writes that part differently here."""
        text = self._probe(chat)
        prompt = self._prompt
        return text[len(prompt) :] if prompt and text.startswith(prompt) else ""

    def _probe(self, chat: Messages, add_generation_prompt: bool = False) -> str:
        """The chat's text, or "" if the template refuses it."""
        try:
            return str(self._apply(chat, add_generation_prompt))
        except (TemplateError, TypeError, ValueError):
            return ""

    def _apply(self, chats: Messages | list[Messages], add_generation_prompt: bool) -> Any:
        options = {**self._variables, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        return self._tokenizer.apply_chat_template(chats, **options)


def _variables_of(template: str) -> set[str]:
    """The names that a template reads without setting them. Only transformers' environment knows all of its tags."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return meta.find_undeclared_variables(_compile_jinja_template(template).environment.parse(template))
