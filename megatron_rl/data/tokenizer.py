"""The model's tokenizer and chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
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
_REPLY = "<<reply>>"
_OBSERVATION = "<<observation>>"
_PROBE_CHAT = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _OBSERVATION},
]
"""Rendering this chat, or its first turns, shows what a template writes around each turn."""


class Tokenizer:
    """Turns problems into token ids, and sampled ids back into text."""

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
            reason = str(error).strip().partition("\n")[0].rstrip(". ")
            if "trust_remote_code" in str(error):
                reason += ". If you trust its code, set model.trust_remote_code=true"
            raise ModelError(f"cannot load the tokenizer of {model.source}: {reason}") from None
        if chat_template and not self._tokenizer.chat_template:
            raise ConfigError(f"{model.source} has no chat template. Set data.chat_template=false for plain prompts")
        self._chat_template = chat_template
        self._size = len(self._tokenizer)
        self.between_turns = cache(self._between_turns)
        self._token_text = cache(lambda token: self.decode(np.array([token], np.int32)))
        self.stop_token_ids = frozenset(model.stop_token_ids() | {self._tokenizer.eos_token_id}) - {None}

    @classmethod
    def of(cls, model: ModelFolder, config: Config) -> Self:
        return cls(model, config.data.chat_template, config.model.trust_remote_code)

    def encode(self, problems: Sequence[Problem]) -> list[Ids]:
        """The prompt ids of each problem, ready for the assistant's reply."""
        texts = self._render(problems)
        start = self._tokenizer.bos_token
        # A template writes its own start token. Plain text may already have one, too.
        needs_start = [not (self._chat_template or (start and text.startswith(start))) for text in texts]
        encoded = {}
        for add in set(needs_start):
            batch = [text for text, needs in zip(texts, needs_start, strict=True) if needs == add]
            encoding = self._tokenizer(batch, add_special_tokens=add, return_attention_mask=False, verbose=False)
            encoded[add] = iter(encoding["input_ids"])
        return [np.array(next(encoded[add]), np.int32) for add in needs_start]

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

        def render_before(reply: int) -> str:
            return self._render([replace(problem, messages=hidden[:reply])])[0]

        if others := [turn for turn in chat if turn["role"] not in ("user", "assistant")]:
            shown = render_before(replies[-1])
            for turn in others:
                if turn["content"].strip() not in shown:
                    raise DataError(
                        f"{problem.place}: the model's chat template leaves out or rewrites {turn['role']} turns"
                    )
        segments: list[Ids] = []  # Replies alternate with the text between them.
        for number in replies:
            if segments:
                _, found, after = render_before(number).rpartition(placeholder)
                if not found:
                    raise DataError(f"{problem.place}: the model's chat template drops earlier turns")
                between = np.array(self._tokenizer.encode(after, add_special_tokens=False, verbose=False), np.int32)
                segments.append(between[len(end) :] if np.array_equal(between[: len(end)], end) else between)
            text = chat[number]["content"]
            if self.thinking_prefix:
                text = re.sub(r"^\s*<think>\n?", "", text)
            segments.append(np.concatenate([self.encode_text(text), end]))
        is_reply = np.arange(len(segments)) % 2 == 0
        return prompt, np.concatenate(segments), np.repeat(is_reply, [len(segment) for segment in segments])

    @cached_property
    def _end_of_reply(self) -> Ids:
        """The ids that the template writes after a reply, up to and including a stop token."""
        written: list[int] = []
        if self._chat_template:
            after = self._tokenizer.apply_chat_template(_PROBE_CHAT[:2], tokenize=False).partition(_REPLY)[2]
            written = self._tokenizer.encode(after, add_special_tokens=False)
        if stops := [number for number, token in enumerate(written) if token in self.stop_token_ids]:
            return np.array(written[: stops[0] + 1], np.int32)
        if not self.stop_token_ids:
            raise ModelError("SFT must teach the model to stop, and its tokenizer and config name no end token")
        eos = self._tokenizer.eos_token_id
        return np.array([min(self.stop_token_ids) if eos is None else eos], np.int32)

    def encode_text(self, text: str) -> Ids:
        """Encodes plain text. Text that spells a control token stays text."""
        return np.array(self._encode_literally(text)["input_ids"], np.int32)

    def encode_span(self, text: str, start: int, end: int) -> tuple[Ids, Ids]:
        """Returns the tokens before `text[start:end]`, and the tokens that overlap it."""
        encoding = self._encode_literally(text, return_offsets_mapping=True)
        if "offset_mapping" not in encoding:
            raise ModelError("the rlpr reward needs a fast tokenizer, and this model has none")
        inside = [number for number, (a, b) in enumerate(encoding["offset_mapping"]) if a < end and b > start]
        ids = np.array(encoding["input_ids"], np.int32)
        return (ids[: inside[0]], ids[inside[0] : inside[-1] + 1]) if inside else (ids, ids[:0])

    @cached_property
    def thinking_prefix(self) -> str:
        """`<think>` if the template opens the reply's thinking, or else "". Graders must see that it is open."""
        try:
            text = self._render([Problem("", _PROBE_CHAT[:1], [], {})])[0]
        except DataError:
            return ""
        return "<think>" if text.rstrip().endswith("<think>") else ""

    def _between_turns(self, stops: frozenset[int]) -> tuple[Ids, Ids]:
        """The ids that the template writes before and after an observation, less the stop token already sampled."""
        before = "\n\n"
        after = "\n\n"
        if self._chat_template:
            text = self._render([Problem("an episode", _PROBE_CHAT, [], {})])[0]
            before, found, after = text.partition(_REPLY)[2].partition(_OBSERVATION)
            if not found:
                raise ConfigError("environment.name needs a chat template that keeps earlier turns")
        first, last = (self._tokenizer.encode(each, add_special_tokens=False) for each in (before, after))
        first = first[next((number + 1 for number, token in enumerate(first) if token in stops), 0) :]
        if not first + last:
            raise ConfigError("environment.name needs a chat template that marks turns")
        return np.array(first, np.int32), np.array(last, np.int32)

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text, decoded by itself. A control token's text is empty."""
        return [self._token_text(token) for token in ids.tolist()]

    def decode(self, ids: Ids) -> str:
        """Decodes without control tokens. It skips ids past the vocabulary, which a padded model may sample."""
        known = ids[ids < self._size].tolist()
        return str(self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def decode_all(self, ids: Ids) -> str:
        """Decodes with control tokens, which shows a prompt as the model sees it."""
        return str(self._tokenizer.decode(ids[ids < self._size].tolist(), clean_up_tokenization_spaces=False))

    def _encode_literally(self, text: str, **options: bool) -> Any:
        whole = text.encode(errors="replace").decode()
        return self._tokenizer(whole, add_special_tokens=False, split_special_tokens=True, verbose=False, **options)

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
