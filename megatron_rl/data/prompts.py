"""Tokenised prompts that fit the model, and the order in which they are drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from megatron_rl.data.dataset import Dataset
from megatron_rl.data.fields import FieldError
from megatron_rl.data.problems import EndlessSource, Problem
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.utils.errors import ConfigError
from moe.architecture import Architecture
from rollout.types import Ids

_REMEMBERED_LENGTHS = 100_000
_DRAWS_APART = 10_000_019


@dataclass(frozen=True, eq=False)
class Prompt:
    problem: Problem
    ids: Ids


class PromptLengthCheck:
    """Prompts over `limit` are left out. One that overruns the model's positions is an error."""

    def __init__(self, tokenizer: Tokenizer, model: Architecture, new_tokens: int, limit: int | None) -> None:
        self._tokenizer = tokenizer
        self._model = model
        self._new_tokens = new_tokens
        self.limit = limit
        self._known: dict[int, int] = {}  # Some data sets repeat each row a hundred times.
        if new_tokens >= model.max_positions:
            raise ConfigError(
                f"max_new_tokens={new_tokens} leaves no room for a prompt in the model's "
                f"{model.max_positions} positions"
            )

    def measure(self, problems: Sequence[Problem], digests: Sequence[int]) -> list[int]:
        """0 stands for tokens that the model cannot take."""
        if len(self._known) > _REMEMBERED_LENGTHS:
            self._known.clear()
        new = {digest: problem for digest, problem in zip(digests, problems, strict=True) if digest not in self._known}
        for digest, ids in zip(new, self._tokenizer.encode(list(new.values())), strict=True):
            self._known[digest] = len(ids) if ids.max(initial=0) < self._model.vocab_size else 0
        return [self._known[digest] for digest in digests]

    def is_overlong(self, tokens: int) -> bool:
        if self.limit is not None and tokens > self.limit:
            return True
        positions = self._model.max_positions
        if tokens + self._new_tokens > positions:
            raise FieldError(
                f"{tokens} prompt tokens and {self._new_tokens} new ones are more than the model's {positions} "
                f"positions. Set data.max_prompt_tokens={positions - self._new_tokens} to leave such rows out, "
                "or lower max_new_tokens"
            )
        if not tokens:
            raise FieldError("the tokenizer gives no tokens, or ones that the model lacks")
        return False


@dataclass
class ChatLengthCheck:
    """The same for SFT, where the replies count too. A chat is never cut, since it would lose its answer."""

    tokenizer: Tokenizer
    model: Architecture
    limit: int | None

    def measure(self, problems: Sequence[Problem], digests: Sequence[int]) -> list[int]:
        chats = (np.concatenate(self.tokenizer.encode_chat(problem)[:2]) for problem in problems)
        return [len(ids) if ids.max() < self.model.vocab_size else 0 for ids in chats]

    def is_overlong(self, tokens: int) -> bool:
        if self.limit is not None and tokens > self.limit:
            return True
        if tokens > (positions := self.model.max_positions):
            raise FieldError(
                f"{tokens} tokens are more than the model's {positions} positions. "
                f"Set sft.max_tokens={positions} to leave such rows out"
            )
        if not tokens:
            raise FieldError("the tokenizer gives tokens that the model lacks")
        return False


class PromptOrder:
    """Endless epochs over the rows. With weights, each source has its own epochs, and its exact share of the draws."""

    def __init__(self, spans: Sequence[range], weights: Sequence[float], seed: int, shuffle: bool) -> None:
        self._spans = list(spans) if weights else [range(spans[-1].stop)]
        exact = [Fraction(str(weight)) for weight in weights or [1]]
        self._shares = [weight / sum(exact) for weight in exact]
        self._seed = seed
        self._shuffle = shuffle
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def __getitem__(self, number: int) -> int:
        source, draw = self.turn(number)
        span = self._spans[source]
        epoch, offset = divmod(draw, len(span))
        if not self._shuffle:
            return span[offset]
        if self._orders.get(source, [None])[0] != epoch:
            entropy = [self._seed, epoch, *[source] * bool(source)]
            self._orders[source] = epoch, np.random.default_rng(entropy).permutation(len(span))
        return span[self._orders[source][1][offset]]

    def turn(self, number: int) -> tuple[int, int]:
        """The source of this draw, and its draws before. A source's kth draw is due at time (k + 1/2) / share."""
        half = Fraction(1, 2)
        shares = self._shares
        counts = [math.floor(max(0, number - len(shares)) * share + half) for share in shares]
        while True:
            source = min(range(len(shares)), key=lambda each: (counts[each] + half) / shares[each])
            if sum(counts) == number:
                return source, counts[source]
            counts[source] += 1


@dataclass(frozen=True)
class PromptStream:
    """A prompt's number in the run tells apart two draws of it."""

    dataset: Dataset
    order: PromptOrder
    tokenizer: Tokenizer
    endless: Mapping[int, EndlessSource]
    """By the source's place in the config."""
    seed: int
    longest: int

    def problem(self, number: int) -> Problem:
        source, draw = self.order.turn(number)
        if source in self.endless:
            fresh = self.endless[source][self.seed * _DRAWS_APART + draw]
            # In place of one that is too long comes one of those that were checked.
            if len(self.tokenizer.encode([fresh])[0]) <= self.longest:
                return fresh
        return self.dataset[self.order[number]]
