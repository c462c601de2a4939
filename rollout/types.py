"""What engines take and give, and what the trainer learns from. Token ids go in and token ids come out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from moe.weights import Bucket

type Ids = NDArray[np.int32]
type Floats = NDArray[np.float32]

NO_WEIGHTS = "the engine has no complete set of weights"
NOT_FINITE = "the model's output is not finite: its weights are damaged or have diverged"


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 is greedy, and reports log-probs at temperature 1."""
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Request:
    """One response to generate. In the embedded engine its draws depend on `seed` alone, and not on the batch."""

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


class Outlet(Protocol):
    """Sends weights straight from the trainer's ranks, so that they need not pass through the driver."""

    def open(self, device: torch.device, gather: Callable[[int], Bucket]) -> Any:
        """All ranks must call `gather` together. Rank 0 gets the bucket of that number, and the others nothing."""

    def close(self) -> None: ...


class WeightSource(Protocol):
    """The trainer's current weights, as a stream of buckets."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Bucket]:
        """The buckets, in this process. Their tensors are valid until the next update."""

    def open_outlets(self, outlet: Outlet) -> list[Any]:
        """Give each rank a copy of the outlet, in place of any before it, and open it. Results come by rank."""

    def on_outlets(self, method: str, *arguments: Any) -> list[Any]: ...


class Engine(Protocol):
    def load_weights(self, weights: WeightSource) -> None:
        """Replace every weight. A stream that lacks a tensor, or has an unknown one, is an error."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """One completion per request, in request order."""
