"""Finds rows that overlap an evaluation set."""

from collections import Counter
from collections.abc import Iterable

from megatron_rl.curation.sieve import Verdict
from megatron_rl.curation.wording import ngrams, whole_text, words_of
from megatron_rl.data.problems import Problem

# Text that this many of a benchmark's prompts share is its template, and says nothing of any one problem.
_TEMPLATE_SHARE, _TEMPLATE_PROMPTS = 0.1, 3


class HeldOut:
    def __init__(self, problems: Iterable[Problem], length: int) -> None:
        self._length, self._wholes, self._pieces = length, dict[str, str](), dict[str, str]()
        benchmarks: dict[str, dict[str, str]] = {}
        for problem in problems:
            asked = "\n".join(turn["content"] for turn in problem.messages if turn["role"] == "user")
            benchmarks.setdefault(problem.benchmark, {}).setdefault(asked, problem.place)
        for prompts in benchmarks.values():
            self._add(prompts)

    def judge(self, problem: Problem) -> Verdict | None:
        for turn in problem.messages:
            for part in (turn["content"], *turn["content"].split("\n\n")):
                if place := self._wholes.get(_key(part)):
                    return Verdict("held-out prompt", f"it is {place}")
        for piece in self._pieces_of(whole_text(problem)):
            if place := self._pieces.get(piece):
                return Verdict("overlap", f"it shares '{piece}' with {place}")
        return None

    def _add(self, prompts: dict[str, str]) -> None:
        common = max(_TEMPLATE_PROMPTS, _TEMPLATE_SHARE * len(prompts))
        lines = Counter(line for text in prompts for line in set(text.splitlines()))
        own = {text: "\n".join(line for line in text.splitlines() if lines[line] < common) for text in prompts}
        counts = Counter(piece for text in own.values() for piece in set(self._pieces_of(text)))
        for text, place in prompts.items():
            self._wholes |= {key: place for key in (_key(text), _key(own[text])) if key}
            self._pieces |= {piece: place for piece in self._pieces_of(own[text]) if counts[piece] < common}

    def _pieces_of(self, text: str) -> list[str]:
        """Without signs, or one short formula would make a match."""
        return ngrams([word for word in words_of(text) if word[0].isalnum()], self._length)


def _key(text: str) -> str:
    return " ".join(words_of(text))
