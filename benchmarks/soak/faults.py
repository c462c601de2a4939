"""Which faults a soak injects, and when."""

import random
from dataclasses import dataclass
from signal import SIGKILL, SIGSTOP, SIGTERM, SIGUSR1, Signals
from typing import Literal

type Target = Literal["server", "server process", "rank", "grader", "grader pool", "reader", "driver", "job"]
"""A server is all its processes, and the job is all of the driver's. The grader pool is the graders' Ray actor."""
type Moment = Literal["rollout", "update", "sync", "save", "recovery"]
"""A phase of a step, or any time soon after the fault before, whether or not the job has recovered from that."""

_MOMENTS: tuple[Moment, ...] = ("rollout", "update", "sync", "save", "recovery")
_LONGEST_DELAY_SECONDS = {"rollout": 0.2, "update": 0.02, "sync": 0.02, "save": 0.02, "recovery": 25.0}
# How many of 50 faults are of each kind. Those that restart the ranks take longest, so there are fewer of them.
_MIX: dict[tuple[Target, Signals], int] = {
    ("server", SIGKILL): 5,
    ("server", SIGSTOP): 4,
    ("server process", SIGKILL): 3,
    ("server process", SIGSTOP): 3,
    ("rank", SIGKILL): 4,
    ("rank", SIGSTOP): 3,
    ("grader", SIGKILL): 7,
    ("grader", SIGSTOP): 5,
    ("grader pool", SIGKILL): 2,
    ("grader pool", SIGSTOP): 2,
    ("reader", SIGKILL): 2,
    ("reader", SIGSTOP): 2,
    ("driver", SIGUSR1): 2,
    ("driver", SIGKILL): 2,
    ("job", SIGTERM): 3,
    ("job", SIGKILL): 1,
}


@dataclass(frozen=True)
class Fault:
    target: Target
    signal: Signals
    moment: Moment
    delay: float = 0.0
    """Seconds after the moment has come."""
    choice: float = 0.0
    """From 0 to 1. It picks the victim among the processes of its kind."""

    @property
    def ends_job(self) -> bool:
        return self.target in ("driver", "job")

    def __str__(self) -> str:
        return f"{self.signal.name} to {'the' if self.ends_job else 'a'} {self.target}"


def draw_faults(count: int, seed: int) -> list[Fault]:
    """Kinds and moments are dealt from shuffled decks, so that 50 faults are sure to have each of them."""
    rng = random.Random(seed)
    kinds = _deal([kind for kind, copies in _MIX.items() for _ in range(copies)], count, rng)
    moments = _deal(list(_MOMENTS), count, rng)
    return [
        Fault(target, signal, moment, rng.uniform(0, _LONGEST_DELAY_SECONDS[moment]), rng.random())
        for (target, signal), moment in zip(kinds, moments, strict=True)
    ]


def _deal[T](deck: list[T], count: int, rng: random.Random) -> list[T]:
    dealt: list[T] = []
    while len(dealt) < count:
        dealt += rng.sample(deck, len(deck))
    return dealt[:count]
