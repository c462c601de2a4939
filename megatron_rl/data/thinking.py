"""The markers around a model's thinking. Graders and data know only `<think>` and `</think>`."""

from collections.abc import Collection
from typing import NamedTuple


class Markers(NamedTuple):
    open: str
    close: str


THINK = Markers("<think>", "</think>")
_FAMILY_MARKERS = (
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),  # Seed-OSS
    Markers("◁think▷", "◁/think▷"),  # Kimi
    Markers("<mm:think>", "</mm:think>"),  # MiniMax
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markers("<|channel>thought", "<channel|>"),  # Gemma
)
# Users ask any model for these in a prompt, and their own rewards then look for them.
_COMMON_MARKERS = (
    Markers("<thought>", "</thought>"),
    Markers("<thinking>", "</thinking>"),
    Markers("<|begin_of_thought|>", "<|end_of_thought|>"),
)
_KNOWN_MARKERS = (THINK, *_FAMILY_MARKERS, *_COMMON_MARKERS)


class Thinking:
    """One model's thinking markers, as its chat template and its added tokens show them."""

    structure_tokens: frozenset[str] = frozenset()
    """The control tokens that `with_think_tags` must see."""
    headers: tuple[str, ...] = ()
    """The texts with control tokens that `with_own_markers` and `with_header` may write."""

    def __init__(self, template: str = "", added_tokens: Collection[str] = ()) -> None:
        found = [pair for pair in _KNOWN_MARKERS if pair.open in template or pair.close in template]
        found += [pair for pair in _KNOWN_MARKERS if pair.close in added_tokens]
        self._own = found[0] if found else THINK
        # Some models spell their markers in ordinary tokens, and their templates never mention them.
        self.markers = list(dict.fromkeys([THINK, *(found or _FAMILY_MARKERS)]))

    def with_think_tags(self, text: str) -> str:
        """The text with `<think>` and `</think>` in place of the model's markers."""
        for pair in self.markers:
            text = _replace(text, pair, THINK)
        return text

    def with_own_markers(self, text: str) -> str:
        """The text with the model's markers in place of `<think>` and `</think>`."""
        return _replace(text, THINK, self._own)

    def with_header(self, prompt: str, text: str) -> str:
        """A reply in the model's own markers, with any header that it needs after this prompt."""
        return text

    def opened_by(self, prompt: str) -> Markers | None:
        """The markers of the thinking that the prompt's last words open, if they do."""
        return next((pair for pair in self.markers if prompt.rstrip().endswith(pair.open)), None)

    def is_left_open(self, reply: str) -> bool:
        """Whether a reply ends inside its thinking. At its very start, any family's markers count."""
        if any(reply.lstrip().startswith(pair.open) and pair.close not in reply for pair in _KNOWN_MARKERS):
            return True
        return THINK.open in self.with_think_tags(reply).rpartition(THINK.close)[2]

    def continuation(self, text: str, opened: Markers | None) -> str:
        """A reply or its start, as the model would write it after a prompt that has opened these markers, or none."""
        if not opened:
            return self.with_own_markers(text)
        text = self.with_think_tags(text)
        if text.lstrip().startswith(THINK.open):
            text = text.lstrip().removeprefix(THINK.open).removeprefix("\n")
        return _replace(text, THINK, opened)


def _replace(text: str, old: Markers, new: Markers) -> str:
    return text.replace(old.open, new.open).replace(old.close, new.close)
