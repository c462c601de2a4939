"""What engines take and give, and what the trainer learns from. Token ids go in and token ids come out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from moe.weights import Bucket

type Ids = NDArray[np.int32]
type Floats = NDArray[np.float32]
type Routes = NDArray[np.unsignedinteger]
"""`[tokens, MoE layers, top_k]`: the experts that each token was sent to. A response's last token is never fed."""
type Ending = Literal["stop", "length"] | None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 is greedy, and reports log-probs at temperature 1."""
    stop_token_ids: frozenset[int] = frozenset()
    top_p: float = 1.0
    top_k: int | None = None
    """Log-probs are those before top-p and top-k."""
    routes: bool = False
    """Whether to record routes, where the engine can."""

    def ending(self, last_token: int, length: int) -> Ending:
        return "stop" if last_token in self.stop_token_ids else "length" if length >= self.max_new_tokens else None


@dataclass(frozen=True, eq=False)
class Completion:
    ids: Ids
    """The sampled tokens, the stop token included."""
    logprobs: Floats
    ending: Ending
    """Nothing while the response is only paused."""
    routes: Routes | None = None

    @property
    def truncated(self) -> bool:
        return self.ending == "length"

    def then(self, more: "Completion") -> "Completion":
        if not (len(self.ids) and len(more.ids)):
            return self if len(self.ids) else more
        routes = None if self.routes is None or more.routes is None else np.concatenate([self.routes, more.routes])
        return Completion(np.append(self.ids, more.ids), np.append(self.logprobs, more.logprobs), more.ending, routes)


NO_TOKENS = Completion(np.empty(0, np.int32), np.empty(0, np.float32), None)


@dataclass(frozen=True, eq=False)
class Request:
    """One response to generate. In the embedded engine its draws depend on `seed` alone, and not on the batch."""

    prompt_ids: Ids
    seed: int
    so_far: Ids = field(default_factory=lambda: NO_TOKENS.ids)
    """The tokens of a paused response. They count towards `max_new_tokens`."""

    @property
    def prefix(self) -> Ids:
        return np.concatenate([self.prompt_ids, self.so_far])

    @property
    def first_unrouted(self) -> int:
        """Earlier tokens keep the routes that they had when their successors were sampled."""
        return len(self.prompt_ids) + len(self.so_far) - 1 if len(self.so_far) else 0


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
    routes: Routes | None = None
    """For the prompt and the response."""
    versions: Ids | None = None
    """For each response token, the steps that the weights which sampled it had been trained for."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Of the reward, before their weights."""
    failed: bool = False
    """Whether a grader failed on it."""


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
