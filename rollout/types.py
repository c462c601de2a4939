"""What engines take and give, and what the trainer learns from. Token ids go in and token ids come out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moe.weights import Bucket

type Ids = NDArray[np.int32]
type Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 is greedy, and reports log-probs at temperature 1."""
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Request:
    """One response to generate. Its random draws depend on `seed` alone, not on the rest of the batch."""

    prompt_ids: Ids
    seed: int


@dataclass(frozen=True, eq=False)
class Completion:
    ids: Ids
    """The sampled tokens, the stop token included."""
    logprobs: Floats
    truncated: bool


@dataclass(frozen=True, eq=False)
class Sample:
    """A graded response. Samples of one step with equal `group` share a prompt and a baseline."""

    group: int
    prompt_ids: Ids
    response_ids: Ids
    reward: float
    logprobs: Floats | None = None
    """The engine's log-prob of each response token, where known."""
    truncated: bool = False
    text: str | None = None


class Engine(Protocol):
    def load_weights(self, weights: Iterable[Bucket]) -> None:
        """Replace every weight. A stream that lacks a tensor, or has an unknown one, is an error."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """One completion per request, in request order."""
