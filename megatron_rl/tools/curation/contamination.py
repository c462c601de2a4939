"""Finds rows that overlap an evaluation set."""

import re
from collections import Counter
from collections.abc import Iterable

from megatron_rl.data.problems import Problem
from megatron_rl.tools.curation.filtering import FilterResult
from megatron_rl.tools.curation.wording import ngrams, whole_text, words_of

# Text that this many of a benchmark's prompts share is its template, and says nothing of any one problem.
_TEMPLATE_FRACTION = 0.1
_TEMPLATE_PROMPTS = 3
_BEFORE_OPTIONS = re.compile(r"(.*)\n\(?A[.):]\s", re.DOTALL)
_SHORTEST_PART = 8  # Words. A shorter prompt may lie inside another problem by chance.
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|\n")


class HeldOutIndex:
    """The prompts of the evaluation sets and their n-grams of `length` words, each with its row's place."""

    def __init__(self, problems: Iterable[Problem], length: int) -> None:
        self._length = length
        self._prompts = dict[str, str]()
        self._ngrams = dict[str, str]()
        self._short_prompts: dict[str, list[tuple[str, str]]] = {}
        """Prompts that are shorter than an n-gram, and their places, by their first words."""
        benchmarks: dict[str, dict[str, str]] = {}
        for problem in problems:
            prompt = "\n".join(turn["content"] for turn in problem.messages if turn["role"] == "user")
            benchmarks.setdefault(problem.benchmark, {}).setdefault(prompt, problem.place)
        for prompts in benchmarks.values():
            self._add(prompts)

    def check(self, problem: Problem) -> FilterResult | None:
        """Says which held-out prompt this problem overlaps, if any."""
        for text in (turn["content"] for turn in problem.messages):
            for part in (text, *text.split("\n\n"), *text.splitlines(), *_SENTENCE_END.split(text)):
                if place := self._prompts.get(_key(part)):
                    return FilterResult("held-out prompt", f"it has {place}")
        words = _plain_words(whole_text(problem))
        for gram in ngrams(words, self._length):
            if place := self._ngrams.get(gram):
                return FilterResult("overlap", f"it shares '{gram}' with {place}")
        for start in ngrams(words, _SHORTEST_PART) if self._short_prompts else []:
            for prompt, place in self._short_prompts.get(start, []):
                if f" {prompt} " in f" {' '.join(words)} ":
                    return FilterResult("held-out prompt", f"it has {place}")
        return None

    def _add(self, prompts: dict[str, str]) -> None:
        """Indexes one benchmark's prompts, without the template that they share."""
        common = max(_TEMPLATE_PROMPTS, _TEMPLATE_FRACTION * len(prompts))
        lines = Counter(line for text in prompts for line in set(text.splitlines()))
        stripped = {text: "\n".join(line for line in text.splitlines() if lines[line] < common) for text in prompts}
        grams = {text: ngrams(_plain_words(stripped[text]), self._length) for text in prompts}
        counts = Counter(gram for each in grams.values() for gram in set(each))
        for text, place in prompts.items():
            before_options = _BEFORE_OPTIONS.match(stripped[text])
            question = before_options[1] if before_options else stripped[text]
            self._prompts |= {key: place for key in map(_key, (text, stripped[text], question)) if key}
            self._ngrams |= {gram: place for gram in grams[text] if counts[gram] < common}
            words = _plain_words(question)
            if _SHORTEST_PART <= len(words) < self._length:
                self._short_prompts.setdefault(" ".join(words[:_SHORTEST_PART]), []).append((" ".join(words), place))


def _plain_words(text: str) -> list[str]:
    """The text's words without its signs, since one short formula would otherwise make a match."""
    return [word for word in words_of(text) if word[0].isalnum()]


def _key(text: str) -> str:
    return " ".join(words_of(text))
