"""gpt-oss's harmony format, in which a reply is several messages, each in a channel. Only the final one answers."""

import re

from more_itertools import chunked

from megatron_rl.data.thinking import THINK, Markers, Thinking

END_OF_MESSAGE = "<|end|>"
_ASSISTANT = "<|start|>assistant"
_ANALYSIS = "<|channel|>analysis<|message|>"
_FINAL = "<|channel|>final<|message|>"
_CHANNELS = Markers(_ANALYSIS, END_OF_MESSAGE + _ASSISTANT + _FINAL)
_REQUIRED_TOKENS = frozenset({"<|start|>", "<|channel|>", "<|message|>", END_OF_MESSAGE})
_TOKENS = _REQUIRED_TOKENS | {"<|constrain|>"}
_TOKEN = re.compile("|".join(map(re.escape, _TOKENS)))
_HEADER = re.compile(r"(<\|(?:start|channel)\|>.*?(?:<\|message\|>|\Z))", re.DOTALL)
_OTHER_ROLE = re.compile(r"<\|start\|>(?!assistant)(\w+)")
_THINK_TAG = re.compile(r"<(/?think)>")


def has_channels(added_tokens: set[str]) -> bool:
    """Whether a model with these added tokens writes in the harmony format."""
    return added_tokens >= _REQUIRED_TOKENS


class Harmony(Thinking):
    """Thinking is whatever the assistant writes outside the final channel."""

    structure_tokens = _TOKENS
    headers = (_CHANNELS.close, _ANALYSIS, _FINAL)

    def __init__(self) -> None:
        self._own = _CHANNELS
        self.markers = [THINK, _CHANNELS]

    def with_think_tags(self, text: str) -> str:
        """The text without headers, and with think tags around all that is not in the final channel."""
        first, *rest = _HEADER.split(text)
        parts = [_TOKEN.sub("", first)]
        is_thinking = False
        for header, body in chunked(rest, 2):
            if not header.endswith("<|message|>"):  # The reply was cut off here, or has no channel at all.
                body = header.removeprefix(_ASSISTANT)
                if not _TOKEN.sub("", body):
                    break
            body = _TOKEN.sub("", body)
            if header.endswith("<|message|>") and _channel(header) == "final":
                parts.append(THINK.close + body if is_thinking else body)
                is_thinking = False
            elif role := _OTHER_ROLE.match(header):
                parts.append(f"\n\n{role[1]}: {_without_think_tags(body)}\n\n")
            else:
                parts.append(("\n\n" if is_thinking else THINK.open) + _without_think_tags(body))
                is_thinking = True
        return "".join(parts)

    def reply_so_far(self, context: str) -> str:
        """The assistant's messages at the end of `context`, with their headers."""
        if context.endswith(_ASSISTANT):  # Any header before this one may only be quoted.
            return _ASSISTANT
        _, start, rest = _OTHER_ROLE.split(context)[-1].partition(_ASSISTANT)
        return start + rest

    def with_header(self, prompt: str, text: str) -> str:
        """Text that names no channel goes into the final one."""
        if not prompt.endswith(_ASSISTANT):
            return text
        if text.lstrip().startswith("<|channel|>"):
            return text.lstrip()
        return _FINAL + text.removeprefix(_CHANNELS.close)


def _channel(header: str) -> str:
    name = re.match(r".*<\|channel\|>(\w+)", header, re.DOTALL)
    return name[1] if name else ""


def _without_think_tags(text: str) -> str:
    """The model may quote a prompt that asks for think tags. That must not end its thinking."""
    return _THINK_TAG.sub(r"[\1]", text)
