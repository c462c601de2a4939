"""The model's tokenizer and chat template."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Self

import numpy as np
from jinja2 import TemplateError

from megatron_rl.config import Config
from megatron_rl.data.problems import Problem
from megatron_rl.data.thinking import THINK, Markers
from megatron_rl.data.vocabulary import Vocabulary
from megatron_rl.utils.errors import ConfigError, DataError
from moe.errors import ModelError
from moe.folder import ModelFolder
from moe.tokenizer_files import (
    OBSERVATION,
    PROBE_CHAT,
    REPLY,
    declared_stop_tokens,
    ids_after_reply,
    load_tokenizer,
    undeclared_end_of_turn,
)
from rollout.types import Ids, Mask

_PROBE = Problem("an episode", PROBE_CHAT[:1], [], {})
_OPENING_TOKENS = 128
"""This many tokens at a prompt's end are enough to see whether it opens the thinking."""


def prefill_of(problem: Problem) -> str:
    """The start of the assistant's turn that an RL problem ends with, or "" if it has none."""
    return problem.messages[-1]["content"] if problem.is_prefilled else ""


def without_prefill(problem: Problem) -> Problem:
    """The problem as templates and graders see it. To graders, a prefill is part of the response."""
    return replace(problem, messages=problem.messages[:-1]) if problem.is_prefilled else problem


class Tokenizer(Vocabulary):
    """Turns problems into token ids, and sampled ids back into text."""

    def __init__(
        self,
        model: ModelFolder,
        chat_template: bool,
        trust_remote_code: bool,
        chosen_stops: Collection[int] | None = None,
    ) -> None:
        """The template's end of turn joins the model's stop tokens, unless the user's `chosen_stops` leave it out."""
        tokenizer = load_tokenizer(model, trust_remote_code)
        if chat_template and not tokenizer.chat_template:
            raise ConfigError(f"{model.source} has no chat template. Set data.chat_template=false for plain prompts")
        self._chat_template = chat_template
        self.stop_token_ids = declared_stop_tokens(model, tokenizer)
        end_of_turn = undeclared_end_of_turn(tokenizer, self.stop_token_ids) if chat_template else None
        if end_of_turn is not None and (chosen_stops is None or end_of_turn in chosen_stops):
            self.stop_token_ids |= {end_of_turn}
        self.next_turn_token = None
        """A token that ends the assistant's turn only by opening the next one, as Ling's `<role>` does."""
        if end_of_turn is not None and end_of_turn not in ids_after_reply(tokenizer, turns=2):
            self.next_turn_token = end_of_turn
        super().__init__(tokenizer, self.stop_token_ids)
        self.check_round_trip(model.source)

    @classmethod
    def of(cls, model: ModelFolder, config: Config) -> Self:
        return cls(model, config.data.chat_template, config.model.trust_remote_code, config.rollout.stop_token_ids)

    def prompt_texts(self, problems: Sequence[Problem]) -> list[str]:
        """The text of each problem's prompt, ready for the assistant's reply or for the rest of a prefilled one.

        Templates never see a prefill, since they would trim it, drop its thinking or end its turn.
        """
        texts = self._render([without_prefill(problem) for problem in problems])
        return [
            text + self.thinking.continuation(prefill, self._opened_by(text)) if prefill else text
            for text, prefill in zip(texts, map(prefill_of, problems), strict=True)
        ]

    def encode(self, problems: Sequence[Problem]) -> list[Ids]:
        """The ids of each problem's prompt."""
        texts = self.prompt_texts(problems)
        start = self._tokenizer.bos_token
        # A template writes its own start token. Plain text may already have one, too.
        needs_start = [not (self._chat_template or (start and text.startswith(start))) for text in texts]
        encoded = {}
        for add in set(needs_start):
            batch = [text for text, needs in zip(texts, needs_start, strict=True) if needs == add]
            encoding = self._tokenizer(batch, add_special_tokens=add, return_attention_mask=False, verbose=False)
            encoded[add] = iter(encoding["input_ids"])
        return [np.array(next(encoded[add]), np.int32) for add in needs_start]

    def dropped_role(self, problem: Problem) -> str | None:
        """The role of a turn that the template leaves out of the prompt. Many drop old replies' thinking on purpose."""
        chat = without_prefill(problem).messages
        if [turn["role"] for turn in chat] == ["user"]:
            return None
        [text] = self._render([replace(problem, messages=chat)])
        for number, turn in enumerate(chat):
            if turn["role"] != "assistant" and turn["content"].strip() not in text:
                # The template may only have rewritten it. If so, other content gives another prompt.
                altered = [*chat[:number], turn | {"content": OBSERVATION}, *chat[number + 1 :]]
                if self._render([replace(problem, messages=altered)]) == [text]:
                    return turn["role"]
        return None

    def reply_start(self, problem: Problem, context: Ids) -> str:
        """What the tokens before a turn already hold of the reply: `<think>` if they open it, and any prefill."""
        prefill = self.thinking.with_think_tags(prefill_of(problem))
        if prefill.lstrip().startswith(THINK.open):
            return prefill
        if prefill or not self._keeps_tags:
            return THINK.open + prefill if self._opened_by(self._render([without_prefill(problem)])[0]) else prefill
        # The tokens decide, since an environment writes prompts and observations that the problem does not have.
        return THINK.open if self._opened_by(self.decode_all(context[-_OPENING_TOKENS:])) else ""

    def reply_text(self, problem: Problem, context: Ids, turn: Ids) -> str:
        """A turn as graders and environments see it, with the start that the tokens before it hold."""
        text = self.decode_continuation(turn) if prefill_of(problem) else self.decode(turn)
        return self.reply_start(problem, context) + text

    def encode_chat(self, problem: Problem) -> tuple[Ids, Ids, Mask]:
        """Returns the first prompt's ids, the ids of all that follows, and a mask of the assistant's among those.

        Each reply follows the text that would prompt it in a rollout. Templates never see the replies themselves, since
        many drop their thinking.
        """
        chat = problem.messages
        replies = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
        prompt = self.encode([replace(problem, messages=chat[: replies[0]])])[0]
        end = self._end_of_reply
        contents = "".join(turn["content"] for turn in chat)
        placeholder = next(f"<<reply {n}>>" for n in count() if f"<<reply {n}>>" not in contents)
        hidden = [turn | {"content": placeholder} if turn["role"] == "assistant" else turn for turn in chat]
        contexts = self._render([replace(problem, messages=hidden[:number]) for number in replies])
        for turn in chat:
            if turn["role"] not in ("user", "assistant") and turn["content"].strip() not in contexts[-1]:
                raise DataError(
                    f"{problem.place}: the model's chat template leaves out or rewrites {turn['role']} turns"
                )
        segments: list[Ids] = []  # Replies alternate with the text between them.
        for number, context in zip(replies, contexts, strict=True):
            if segments:
                _, found, after = context.rpartition(placeholder)
                if not found:
                    raise DataError(f"{problem.place}: the model's chat template drops earlier turns")
                between = np.array(self._tokenizer.encode(after, add_special_tokens=False, verbose=False), np.int32)
                segments.append(between[len(end) :] if np.array_equal(between[: len(end)], end) else between)
            text = self._whole_reply(context, chat[number]["content"])
            segments.append(np.concatenate([self.encode_text(text), end]))
        is_reply = np.arange(len(segments)) % 2 == 0
        return prompt, np.concatenate(segments), np.repeat(is_reply, [len(segment) for segment in segments])

    def between_turns(self, stops: Collection[int], problem: Problem = _PROBE) -> tuple[Ids, Ids]:
        """The ids that the template writes before and after an observation, less the stop token already sampled."""
        before = "\n\n"
        after = "\n\n"
        if self._chat_template:
            # The row's messages may switch thinking on or off. As in an episode's prompt, the last is the user's.
            chat = [*problem.messages[:-1], problem.messages[-1] | {"role": "user"}, *PROBE_CHAT[1:]]
            _, has_reply, rest = self._render([replace(problem, messages=chat)])[0].rpartition(REPLY)
            before, has_observation, after = rest.partition(OBSERVATION)
            if not (has_reply and has_observation):
                raise ConfigError("environment.name needs a chat template that keeps earlier turns")
        first, last = (self._tokenizer.encode(each, add_special_tokens=False) for each in (before, after))
        first = first[next((number + 1 for number, token in enumerate(first) if token in stops), 0) :]
        if not first + last:
            raise ConfigError("environment.name needs a chat template that marks turns")
        return np.array(first, np.int32), np.array(last, np.int32)

    def _whole_reply(self, context: str, reply: str) -> str:
        """The text to train on after `context`. A reply without thinking closes the thinking that `context` opens."""
        opened = self._opened_by(context)
        thoughts, closed, _ = self.thinking.with_think_tags(reply).partition(THINK.close)
        if closed and THINK.open not in thoughts and not opened:  # It was sampled after a prompt that did open it.
            reply = f"{THINK.open}\n{reply}"
        text = self.thinking.continuation(reply, opened)
        if not opened or opened.close in text:
            return text
        # Templates that put a newline after the opening marker write empty thinking in this way.
        return f"\n{opened.close}\n\n{text}" if context.endswith("\n") else opened.close + text

    def _opened_by(self, prompt: str) -> Markers | None:
        return self.thinking.opened_by(prompt.removesuffix(self._first_thoughts))

    @cached_property
    def _keeps_tags(self) -> bool:
        """Whether tokens can show that thinking is open. A vocabulary of whole words may have none for the tag."""
        return THINK.open in self.decode_all(self.encode_text(THINK.open))

    @cached_property
    def _first_thoughts(self) -> str:
        """What the template writes after it has opened the thinking, such as a newline or a first word."""
        if not self._chat_template:
            return ""
        try:
            prompt = self._render([_PROBE])[0]
            chat = self._tokenizer.apply_chat_template(_PROBE.messages, tokenize=False)
        except (DataError, TemplateError):
            return ""
        generation_prompt = prompt[len(chat) :] if prompt.startswith(chat) else ""
        for pair in self.thinking.markers:
            _, found, thoughts = generation_prompt.rpartition(pair.open)
            if found and pair.close not in thoughts:
                return thoughts
        return ""

    @cached_property
    def _end_of_reply(self) -> Ids:
        """The ids that the template writes after a reply, up to and including a stop token."""
        written = ids_after_reply(self._tokenizer, turns=2) if self._chat_template else []
        if stops := [number for number, token in enumerate(written) if token in self.stop_token_ids]:
            return np.array(written[: stops[0] + 1], np.int32)
        if not self.stop_token_ids:
            raise ModelError("SFT must teach the model to stop, and its tokenizer and config name no end token")
        eos = self._tokenizer.eos_token_id
        return np.array([min(self.stop_token_ids) if eos is None else eos], np.int32)

    def _render(self, problems: Sequence[Problem]) -> list[str]:
        chats = [problem.messages for problem in problems]
        if not (self._chat_template and chats):
            return ["\n\n".join(message["content"] for message in chat) for chat in chats]
        try:
            return list(self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            if len(problems) > 1:  # Render each alone, to name the row at fault.
                return [self._render([problem])[0] for problem in problems]
            raise DataError(f"{problems[0].place}: the model's chat template refuses these messages: {error}") from None
