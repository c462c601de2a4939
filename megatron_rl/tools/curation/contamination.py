"""Finds rows that overlap an evaluation set."""

import re
from collections import Counter
from collections.abc import Iterable

from megatron_rl.data.problems import Problem
from megatron_rl.tools.curation.filtering import FilterResult
from megatron_rl.tools.curation.wording import ngrams, whole_text, words_of

# Text that this many of a benchmark's prompts share is its template, and says nothing of any one problem.
_TEMPLATE_SHARE = 0.1
_TEMPLATE_PROMPTS = 3
_BEFORE_OPTIONS = re.compile(r"(.*)\n\(?A[.):]\s", re.DOTALL)
_SHORTEST_PART = 8  # Words. A shorter prompt may lie inside another problem by chance.
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|\n")


class HeldOut:
    def __init__(self, problems: Iterable[Problem], length: int) -> None:
        self._length = length
        self._wholes = dict[str, str]()
        self._pieces = dict[str, str]()
        self._short: dict[str, list[tuple[str, str]]] = {}
        """Prompts with fewer words than a piece, and their places, by how they begin."""
        benchmarks: dict[str, dict[str, str]] = {}
        for problem in problems:
            asked = "\n".join(turn["content"] for turn in problem.messages if turn["role"] == "user")
            benchmarks.setdefault(problem.benchmark, {}).setdefault(asked, problem.place)
        for prompts in benchmarks.values():
            self._add(prompts)

    def judge(self, problem: Problem) -> FilterResult | None:
        for text in (turn["content"] for turn in problem.messages):
            for part in (text, *text.split("\n\n"), *text.splitlines(), *_SENTENCE_END.split(text)):
                if place := self._wholes.get(_key(part)):
                    return FilterResult("held-out prompt", f"it has {place}")
        words = _plain_words(whole_text(problem))
        for piece in ngrams(words, self._length):
            if place := self._pieces.get(piece):
                return FilterResult("overlap", f"it shares '{piece}' with {place}")
        for start in ngrams(words, _SHORTEST_PART) if self._short else []:
            for prompt, place in self._short.get(start, []):
                if f" {prompt} " in f" {' '.join(words)} ":
                    return FilterResult("held-out prompt", f"it has {place}")
        return None

    def _add(self, prompts: dict[str, str]) -> None:
        common = max(_TEMPLATE_PROMPTS, _TEMPLATE_SHARE * len(prompts))
        lines = Counter(line for text in prompts for line in set(text.splitlines()))
        own = {text: "\n".join(line for line in text.splitlines() if lines[line] < common) for text in prompts}
        pieces = {text: ngrams(_plain_words(own[text]), self._length) for text in prompts}
        counts = Counter(piece for each in pieces.values() for piece in set(each))
        for text, place in prompts.items():
            question = found[1] if (found := _BEFORE_OPTIONS.match(own[text])) else own[text]
            self._wholes |= {key: place for key in map(_key, (text, own[text], question)) if key}
            self._pieces |= {piece: place for piece in pieces[text] if counts[piece] < common}
            if _SHORTEST_PART <= len(words := _plain_words(question)) < self._length:
                self._short.setdefault(" ".join(words[:_SHORTEST_PART]), []).append((" ".join(words), place))


def _plain_words(text: str) -> list[str]:
    """Without signs, or one short formula would make a match."""
    return [word for word in words_of(text) if word[0].isalnum()]


def _key(text: str) -> str:
    return " ".join(words_of(text))
