"""The model's tokenizer and chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from jinja2 import TemplateError

from megatron_rl.config import Config
from megatron_rl.data.problems import Problem
from megatron_rl.utils.errors import ConfigError, DataError
from moe.errors import ModelError
from moe.folder import ModelFolder
from rollout.types import Ids, Mask

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_ROLES = ("user", "assistant", "user")
_REPLY = "<<reply>>"
_OBSERVATION = "<<observation>>"


class Tokenizer:
    def __init__(self, model: ModelFolder, chat_template: bool, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer, PreTrainedConfig

        # transformers would make up an empty tokenizer.
        if not any(any(model.path.glob(pattern)) for pattern in _VOCABULARY_FILES):
            raise ModelError(f"{model.source} has no tokenizer files, such as tokenizer.json")
        # transformers has no config class for Ling, and a tokenizer needs none.
        options = {"config": PreTrainedConfig()} if model.config.get("model_type") == "bailing_moe" else {}
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.path, trust_remote_code=trust_remote_code, **options
            )
        except (ImportError, KeyError, OSError, ValueError) as error:
            hint = ". If you trust its code, set model.trust_remote_code=true" * ("trust_remote_code" in str(error))
            reason = str(error).strip().partition("\n")[0].rstrip(". ")
            raise ModelError(f"cannot load the tokenizer of {model.source}: {reason}{hint}") from None
        if chat_template and not self._tokenizer.chat_template:
            raise ConfigError(f"{model.source} has no chat template. Set data.chat_template=false for plain prompts")
        self._chat_template = chat_template
        self._size = len(self._tokenizer)
        self._between_turns = dict[frozenset[int], tuple[Ids, Ids]]()
        self._pieces = dict[int, str]()
        self.stop_token_ids = frozenset(model.stop_token_ids() | {self._tokenizer.eos_token_id}) - {None}

    @classmethod
    def of(cls, model: ModelFolder, config: Config) -> Self:
        return cls(model, config.data.chat_template, config.model.trust_remote_code)

    def encode(self, problems: Sequence[Problem]) -> list[Ids]:
        texts = self._render(problems)
        start = self._tokenizer.bos_token
        # A template writes its own start token. Plain text may already have one, too.
        unmarked = [not (self._chat_template or (start and text.startswith(start))) for text in texts]
        encoded = {}
        for add in set(unmarked):
            alike = [text for text, lacks in zip(texts, unmarked, strict=True) if lacks == add]
            options = {"add_special_tokens": add, "return_attention_mask": False, "verbose": False}
            encoded[add] = iter(self._tokenizer(alike, **options)["input_ids"])
        return [np.array(next(encoded[add]), np.int32) for add in unmarked]

    def encode_chat(self, problem: Problem) -> tuple[Ids, Ids, Mask]:
        """The first prompt, all that follows it, and which of that is the assistant's.

        Each reply follows the text that would prompt it in a rollout. Templates never see the replies themselves, since
        many drop their thinking.
        """
        chat = problem.messages
        replies = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
        prompt = self.encode([replace(problem, messages=chat[: replies[0]])])[0]
        end = self._end_of_reply
        mark = next(mark for n in count() if (mark := f"<<reply {n}>>") not in "".join(t["content"] for t in chat))
        hidden = [turn | {"content": mark} if turn["role"] == "assistant" else turn for turn in chat]
        if others := [turn for turn in chat if turn["role"] not in ("user", "assistant")]:
            shown = self._render([replace(problem, messages=hidden[: replies[-1]])])[0]
            for turn in (turn for turn in others if turn["content"].strip() not in shown):
                raise DataError(
                    f"{problem.place}: the model's chat template leaves out or rewrites {turn['role']} turns"
                )
        pieces: list[Ids] = []
        for number in replies:
            if pieces:
                _, found, after = self._render([replace(problem, messages=hidden[:number])])[0].rpartition(mark)
                if not found:
                    raise DataError(f"{problem.place}: the model's chat template drops earlier turns")
                between = np.array(self._tokenizer.encode(after, add_special_tokens=False, verbose=False), np.int32)
                pieces.append(between[len(end) :] if np.array_equal(between[: len(end)], end) else between)
            text = re.sub(r"^\s*<think>\n?", "", chat[number]["content"]) if self.opening else chat[number]["content"]
            pieces.append(np.concatenate([self.encode_text(text), end]))
        return prompt, np.concatenate(pieces), np.repeat(np.arange(len(pieces)) % 2 == 0, [*map(len, pieces)])

    @cached_property
    def _end_of_reply(self) -> Ids:
        """What the template writes after a reply, up to a stop token."""
        written: list[int] = []
        if self._chat_template:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
            after = self._tokenizer.apply_chat_template(chat, tokenize=False).partition(_REPLY)[2]
            written = self._tokenizer.encode(after, add_special_tokens=False)
        if stops := [number for number, token in enumerate(written) if token in self.stop_token_ids]:
            return np.array(written[: stops[0] + 1], np.int32)
        if not self.stop_token_ids:
            raise ModelError("SFT must teach the model to stop, and its tokenizer and config name no end token")
        own = self._tokenizer.eos_token_id
        return np.array([min(self.stop_token_ids) if own is None else own], np.int32)

    def encode_text(self, text: str) -> Ids:
        """Text that spells a control token stays text."""
        return np.array(self._as_text(text)["input_ids"], np.int32)

    def encode_span(self, text: str, start: int, end: int) -> tuple[Ids, Ids]:
        """The tokens before `text[start:end]`, and those that overlap it."""
        encoding = self._as_text(text, return_offsets_mapping=True)
        if "offset_mapping" not in encoding:
            raise ModelError("the rlpr reward needs a fast tokenizer, and this model has none")
        inside = [number for number, (a, b) in enumerate(encoding["offset_mapping"]) if a < end and b > start]
        ids = np.array(encoding["input_ids"], np.int32)
        return (ids[: inside[0]], ids[inside[0] : inside[-1] + 1]) if inside else (ids, ids[:0])

    @cached_property
    def opening(self) -> str:
        """Some templates begin the reply's thinking for the model. Graders must see that it has begun."""
        chat = [{"role": "user", "content": "?"}]
        try:
            text = self._render([Problem("", chat, [], {})])[0]
        except DataError:
            return ""
        return "<think>" * text.rstrip().endswith("<think>")

    def between_turns(self, stops: frozenset[int]) -> tuple[Ids, Ids]:
        """What the template writes around an observation, from after the stop token that the model has sampled."""
        if stops not in self._between_turns:
            before = after = "\n\n"
            if self._chat_template:
                chat = [
                    {"role": role, "content": text}
                    for role, text in zip(_ROLES, ["?", _REPLY, _OBSERVATION], strict=True)
                ]
                text = self._render([Problem("an episode", chat, [], {})])[0]
                before, found, after = text.partition(_REPLY)[2].partition(_OBSERVATION)
                if not found:
                    raise ConfigError("environment.name needs a chat template that keeps earlier turns")
            first, last = (self._tokenizer.encode(each, add_special_tokens=False) for each in (before, after))
            first = first[next((number + 1 for number, token in enumerate(first) if token in stops), 0) :]
            if not first + last:
                raise ConfigError("environment.name needs a chat template that marks turns")
            self._between_turns[stops] = np.array(first, np.int32), np.array(last, np.int32)
        return self._between_turns[stops]

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text by itself. That of a control token is empty."""
        for token in set(ids.tolist()) - self._pieces.keys():
            self._pieces[token] = self.decode(np.array([token], np.int32))
        return [self._pieces[token] for token in ids.tolist()]

    def decode(self, ids: Ids) -> str:
        """Models have more rows than tokenizers have tokens, and may sample one of the spare ids."""
        known = ids[ids < self._size].tolist()
        return str(self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _as_text(self, text: str, **options: bool) -> Any:
        whole = text.encode(errors="replace").decode()
        return self._tokenizer(whole, add_special_tokens=False, split_special_tokens=True, verbose=False, **options)

    def _render(self, problems: Sequence[Problem]) -> list[str]:
        chats = [problem.messages for problem in problems]
        if not (self._chat_template and chats):
            return ["\n\n".join(message["content"] for message in chat) for chat in chats]
        try:
            return list(self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            if len(problems) > 1:  # To find the row.
                return [self._render([problem])[0] for problem in problems]
            raise DataError(f"{problems[0].place}: the model's chat template refuses these messages: {error}") from None
