"""What every engine offers: requests that can be added, awaited and paused one by one, and new weights."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from operator import add, sub
from typing import NamedTuple, Protocol, runtime_checkable

from moe.errors import EngineError
from rollout.types import Completion, Request, Sampling
from rollout.weight_source import WeightSource

NO_WEIGHTS = "the engine has no complete set of weights"

type Replies = list[tuple[Request, Completion]]
type PollInterrupts = Callable[[], None]
"""Called often during a long wait. It raises to end the wait, as on a stop signal or the death of a rank."""


class NotFiniteError(EngineError):
    def __init__(self) -> None:
        super().__init__("the model's output is not finite: its weights are damaged or have diverged")


class NeedsWeightsError(EngineError):
    """A generation can go on only after `Engine.restart` and a weight sync."""


class Generation(Protocol):
    """Sampling with one set of weights. Each request gets at most one reply, which holds its new tokens only."""

    def add(self, requests: Sequence[Request]) -> None:
        """Requests start in the order given, as room allows."""

    def poll(self, unattended: bool = False) -> Replies:
        """Work or wait for a moment, and return the responses that have ended.

        `unattended` says that the caller is a background thread, which could not restart a server. Such a failure is
        then left for the next call to raise.
        """

    def pause(self) -> Replies:
        """End the generation, and return all tokens not yet returned. The engine is then idle."""


@runtime_checkable
class ShowsProgress(Protocol):
    """A generation that can show a response's tokens before the response has ended."""

    def unfinished(self) -> Replies: ...


class Usage(NamedTuple):
    """How busy an engine has been since it started, as means over its servers."""

    busy_seconds: float = 0.0
    response_seconds: float = 0.0
    load_reports: float = 0.0
    """How often a busy replica has said how full it is. The next two are sums over those reports."""
    cache_use: float = 0.0
    queued: float = 0.0
    requests: float = 0.0
    """The requests that have returned tokens. The rest are sums over those."""
    retractions: float = 0.0
    prefix_tokens: float = 0.0
    cached_tokens: float = 0.0
    lost_servers: float = 0.0
    """This one is a count over all servers."""

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(add, self, other))

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(*map(sub, self, earlier))


class Meter:
    """Integrates the number of responses in flight over time. One thread sets it, and any may read it."""

    def __init__(self) -> None:
        self._state = (Usage(), 0, time.perf_counter())

    def set(self, responses: int) -> None:
        self._state = (self.read(), responses, time.perf_counter())

    def add(self, counts: Usage) -> None:
        total, responses, since = self._state
        self._state = (total.plus(counts), responses, since)

    def read(self) -> Usage:
        total, responses, since = self._state
        if not responses:
            return total
        seconds = time.perf_counter() - since
        return total.plus(Usage(busy_seconds=seconds, response_seconds=seconds * responses))


class Sampler(ABC):
    """Turns requests into completions: an engine, or rollout functions on top of one."""

    @abstractmethod
    def start(self, sampling: Sampling) -> Generation: ...

    def completed(
        self, requests: Sequence[Request], sampling: Sampling, poll_interrupts: PollInterrupts
    ) -> Iterator[tuple[Request, Completion]]:
        """Each request's whole completion, as it ends."""
        generation = self.start(sampling)
        waiting = len(requests)
        try:
            generation.add(requests)
            while waiting:
                poll_interrupts()
                replies = generation.poll()
                waiting -= len(replies)
                yield from replies
        finally:
            generation.pause()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """The whole completions, in the order of the requests."""
        done = dict(self.completed(requests, sampling, lambda: None))
        return [done[request] for request in requests]


class Engine(Sampler):
    may_pause = False
    """While this is set, a generation may raise NeedsWeightsError so that new servers can join it."""

    @abstractmethod
    def load_weights(self, weights: WeightSource) -> int:
        """Take these weights, while idle, and return the bytes that travelled.

        An engine that still holds their frozen tensors reads only their `Changes`. A stream that lacks a tensor, or has
        an unknown one, is an error.
        """

    def sleep(self, poll_interrupts: PollInterrupts = lambda: None) -> None:
        """Free the GPU memory that is shared with the trainer, if there is any. `load_weights` wakes the engine."""

    def restart(self, poll_interrupts: PollInterrupts) -> None:
        """Wait until the lost servers have been replaced. The engine then needs its weights again."""
        raise NotImplementedError("this engine has no servers")

    def usage(self) -> Usage:
        return Usage()


class NoEngine(Engine):
    """For runs that never generate: SFT, and training on saved rollouts, without evaluation."""

    def load_weights(self, weights: WeightSource) -> int:
        """The weights are not even read."""
        return 0

    def start(self, sampling: Sampling) -> Generation:
        raise EngineError("this run has no engine")
