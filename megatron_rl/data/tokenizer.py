"""The model's tokenizer and chat template."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np

from megatron_rl.config import Config
from megatron_rl.data.chat_template import ChatTemplate
from megatron_rl.data.harmony import END_OF_MESSAGE, Harmony
from megatron_rl.data.problems import Problem
from megatron_rl.data.replies import ReplyWriter
from megatron_rl.data.thinking import THINK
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
    ids_of,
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
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """The template's end of turn joins the model's stop tokens, unless the user's `chosen_stops` leave it out."""
        tokenizer = load_tokenizer(model, trust_remote_code)
        if chat_template and not tokenizer.chat_template:
            raise ConfigError(f"{model.source} has no chat template. Set data.chat_template=false for plain prompts")
        self._chat_template = ChatTemplate(tokenizer, template_variables or {}) if chat_template else None
        self._declared_stops = declared_stop_tokens(model, tokenizer)
        self.stop_token_ids = self._declared_stops
        end_of_turn = undeclared_end_of_turn(tokenizer, self.stop_token_ids) if chat_template else None
        if end_of_turn is not None and (chosen_stops is None or end_of_turn in chosen_stops):
            self.stop_token_ids |= {end_of_turn}
        between_turns = ids_after_reply(tokenizer, turns=3) if chat_template else []
        ends = [token for token in between_turns if token in self._declared_stops or token == end_of_turn]
        self.next_turn_token = ends[0] if ends and ends[0] not in ids_after_reply(tokenizer, turns=2) else None
        """A token that ends the assistant's turn only by opening the next one, as GLM's `<|user|>` does."""
        super().__init__(tokenizer, self.stop_token_ids)
        self.check_round_trip(model.source)
        adds_space = self.decode_continuation(self.encode_text("a")).startswith(" ")
        self._replies = ReplyWriter(self.thinking, self._chat_template, adds_space)

    @classmethod
    def of(cls, model: ModelFolder, config: Config) -> Self:
        data = config.data
        stops = config.rollout.stop_token_ids
        return cls(model, data.chat_template, config.model.trust_remote_code, stops, data.chat_template_kwargs)

    def prompt_texts(self, problems: Sequence[Problem]) -> list[str]:
        """The text of each problem's prompt, ready for the assistant's reply or for the rest of a prefilled one.

        Templates never see a prefill, since they would trim it, drop its thinking or end its turn.
        """
        texts = self._render([without_prefill(problem) for problem in problems])
        return [
            text + self._replies.start(text, prefill) if prefill else text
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
        if messages := self._harmony_messages(context):
            return self.thinking.with_think_tags(messages)
        prefill = self.thinking.with_think_tags(prefill_of(problem))
        if prefill.lstrip().startswith(THINK.open):
            return prefill
        if prefill or not self._keeps_tags:
            [prompt] = self._render([without_prefill(problem)])
            return THINK.open + prefill if self._replies.opened_by(prompt) else prefill
        # The tokens decide, since an environment writes prompts and observations that the problem does not have.
        return THINK.open if self._replies.opened_by(self.decode_all(context[-_OPENING_TOKENS:])) else ""

    def reply_text(self, problem: Problem, context: Ids, turn: Ids) -> str:
        """A turn as graders and environments see it, with the start that the tokens before it hold."""
        if messages := self._harmony_messages(context):
            return self.thinking.with_think_tags(messages + self._decode_with_own_markers(turn))
        text = self.decode_continuation(turn) if prefill_of(problem) else self.decode(turn)
        return self.reply_start(problem, context) + text

    def as_sampled(self, context: Ids, text: str) -> str:
        """Text with think tags, as the model would write it after these tokens."""
        prompt = self.decode_all(context[-_OPENING_TOKENS:])
        return self.thinking.with_header(prompt, self.thinking.with_own_markers(text))

    def encode_chat(self, problem: Problem) -> tuple[Ids, Ids, Mask]:
        """Returns the first prompt's ids, the ids of all that follows, and a mask of the assistant's among those.

        Each reply follows the text that would prompt it in a rollout. Templates never see the replies themselves, since
        many drop their thinking.
        """
        chat = problem.messages
        replies = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
        prompt = self.encode([replace(problem, messages=chat[: replies[0]])])[0]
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
        for number, context, next_context in zip(replies, contexts, [*contexts[1:], None], strict=True):
            reply = self.encode_reply(self._replies.whole(context, chat[number]["content"], problem.place))
            if next_context is None:
                segments.append(np.concatenate([reply, self._end_of_reply]))
                break
            _, found, after = next_context.rpartition(placeholder)
            if not found:
                raise DataError(f"{problem.place}: the model's chat template drops earlier turns")
            end, between = self._split_off_end(after)
            segments += [np.concatenate([reply, end]), between]
        is_reply = np.arange(len(segments)) % 2 == 0
        return prompt, np.concatenate(segments), np.repeat(is_reply, [len(segment) for segment in segments])

    def between_turns(self, stops: Collection[int], problem: Problem = _PROBE) -> tuple[Ids, Ids]:
        """The ids that the template writes before and after an observation, less the stop token already sampled."""
        first, last = (ids_of(self._tokenizer, text) for text in self._around_observation(problem))
        first = first[self._tokens_sampled(first, stops) :]
        if not first + last:
            raise ConfigError("environment.name needs a chat template that marks turns")
        return np.array(first, np.int32), np.array(last, np.int32)

    def encode_observation(self, problem: Problem, stops: Collection[int], text: str, max_tokens: int) -> Ids:
        """The ids from a turn that ended at one of `stops` to the model's next turn, with `text` as the user's."""
        ids = self.encode_text(text)
        if len(ids) > max_tokens or self._control_text.search(text):
            first, last = self.between_turns(stops, problem)
            return np.concatenate([first, ids[:max_tokens], last])
        # A token may span the template's text and the observation's, as the space after `User:` and a word do.
        before, after = self._around_observation(problem)
        whole = ids_of(self._tokenizer, before + text.encode(errors="replace").decode() + after)
        return np.array(whole[self._tokens_sampled(ids_of(self._tokenizer, before), stops) :], np.int32)

    def _around_observation(self, problem: Problem) -> tuple[str, str]:
        if not self._chat_template:
            return "\n\n", "\n\n"
        # The row's messages may switch thinking on or off. As in an episode's prompt, the last is the user's.
        chat = [*problem.messages[:-1], problem.messages[-1] | {"role": "user"}, *PROBE_CHAT[1:]]
        _, has_reply, rest = self._render([replace(problem, messages=chat)])[0].rpartition(REPLY)
        before, has_observation, after = rest.partition(OBSERVATION)
        if not (has_reply and has_observation):
            raise ConfigError("environment.name needs a chat template that keeps earlier turns")
        return before, after

    def _tokens_sampled(self, after_reply: list[int], stops: Collection[int]) -> int:
        """How many of the ids that the template writes after a reply the model's stop token stands for."""
        if stops and self._starts_with_harmonys_end(after_reply):
            return 1
        return next((number + 1 for number, token in enumerate(after_reply) if token in stops), 0)

    def _split_off_end(self, after_reply: str) -> tuple[Ids, Ids]:
        """The ids that end an SFT reply, and the ids from there to the next reply."""
        between = ids_of(self._tokenizer, after_reply)
        end = self._end_of_reply
        if self.next_turn_token is not None and self._declared_stops.intersection(between[:1]):
            end = np.array(between[:1], np.int32)  # GLM ends a turn with the next role's token, which may be a tool's.
        is_repeated = between[: len(end)] == end.tolist() or self._starts_with_harmonys_end(between)
        return end, np.array(between[len(end) :] if is_repeated else between, np.int32)

    def _starts_with_harmonys_end(self, ids: list[int]) -> bool:
        """gpt-oss ends its turn with `<|return|>`, and its template writes `<|end|>` there in earlier turns."""
        return isinstance(self.thinking, Harmony) and self._tokenizer.convert_ids_to_tokens(ids[:1]) == [END_OF_MESSAGE]

    def _harmony_messages(self, context: Ids) -> str:
        """In the harmony format, the start of the reply, which decides the channel that a turn goes on in."""
        return self.thinking.reply_so_far(self.decode_all(context)) if isinstance(self.thinking, Harmony) else ""

    @cached_property
    def _keeps_tags(self) -> bool:
        """Whether tokens can show that thinking is open. A vocabulary of whole words may have none for the tag."""
        return THINK.open in self.decode_all(self.encode_text(THINK.open))

    @cached_property
    def _end_of_reply(self) -> Ids:
        """The ids that the template writes after a reply, up to and including a stop token."""
        written = ids_after_reply(self._tokenizer, turns=2) if self._chat_template else []
        if stops := [number for number, token in enumerate(written) if token in self.stop_token_ids]:
            return np.array(written[: stops[0] + 1], np.int32)
        if self.next_turn_token in self._declared_stops:
            return np.array([self.next_turn_token], np.int32)
        if not self.stop_token_ids:
            raise ModelError("SFT must teach the model to stop, and its tokenizer and config name no end token")
        eos = self._tokenizer.eos_token_id
        return np.array([min(self.stop_token_ids) if eos is None else eos], np.int32)

    def _render(self, problems: Sequence[Problem]) -> list[str]:
        if self._chat_template:
            return self._chat_template.render(problems)
        return ["\n\n".join(message["content"] for message in problem.messages) for problem in problems]
