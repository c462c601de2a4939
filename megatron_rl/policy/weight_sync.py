"""Passes the weights, and on shared GPUs the memory, between the trainer and the engine. Lost servers are replaced."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.policy.policy import Policy
from rollout.engine import Engine
from rollout.sglang.client import ServerLostError
from rollout.sglang.engine import SGLangEngine

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightSync:
    policy: Policy
    engine: Engine
    check_for_stop: Callable[[], None]
    max_restarts: int
    offloads: bool = False
    """Whether the two take turns in memory. Each takes back what it needs when it is next used."""

    def to_trainer(self) -> None:
        if self.offloads and isinstance(self.engine, SGLangEngine):
            self.persist(self.engine.release_memory)

    def to_engine(self) -> None:
        self.persist(self._send_weights, needs_weights=False)

    def lend[T](self, work: Callable[[], T], pause: Callable[[], None]) -> T:
        """For the trainer's work in the middle of a rollout. `pause` makes the engine idle."""
        if not self.offloads:
            return work()
        pause()
        self.to_trainer()
        result = work()
        self.to_engine()
        return result

    def persist[T](self, work: Callable[[], T], needs_weights: bool = True) -> T:
        """Do `work` again after each server that is lost during it has been replaced."""
        lost = None
        restarts = 0
        while True:
            try:
                if lost:
                    self._replace(lost)
                    if needs_weights:
                        self._send_weights()
                return work()
            except ServerLostError as error:
                self.check_for_stop()  # The signal that stops the job may have ended the server.
                if restarts == self.max_restarts:
                    error.args = (f"{error}\nGave up after rollout.max_restarts={restarts}",)
                    raise
                lost = error
                restarts = restarts + 1
                _log.warning("%s\nReplacing it, and sending its requests again.", error)

    def _replace(self, lost: ServerLostError) -> None:
        assert isinstance(self.engine, SGLangEngine)
        if self.offloads:  # A server sizes its cache by the memory that is free when it starts.
            self.policy.offload(keep_weights=False)
        self.engine.replace(lost.url, self.offloads, self.check_for_stop)
        if self.offloads:
            self.engine.release_memory()

    def _send_weights(self) -> None:
        if self.offloads:
            self.policy.offload(keep_weights=True)
        self.engine.load_weights(self.policy.weights())
        if self.offloads:
            self.policy.offload(keep_weights=False)
