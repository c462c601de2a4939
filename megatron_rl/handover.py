"""Passes the weights, and on shared GPUs the memory, between the trainer and the engine."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.policy import Policy
from rollout.engine import Engine


@dataclass(frozen=True)
class Handover:
    policy: Policy
    engine: Engine
    release_engine: Callable[[], None] | None = None
    """Given when the two take turns in memory. Each takes back what it needs when it is next used."""

    def to_trainer(self) -> None:
        if self.release_engine:
            self.release_engine()

    def to_engine(self) -> None:
        if self.release_engine:
            self.policy.offload(keep_weights=True)
        self.engine.load_weights(self.policy.weights())
        if self.release_engine:
            self.policy.offload(keep_weights=False)
