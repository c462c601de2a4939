"""Sends the policy's weights to the engine and, with `rollout.offload`, moves each out of the other's way."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from megatron_rl.policy.policy import Policy
from rollout.engine import Engine, NeedsWeightsError, NoEngine, PollInterrupts
from rollout.sglang.client import ServerLostError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightSync:
    policy: Policy
    engine: Engine
    offloads: bool = False
    """Whether the trainer frees its GPU memory during generation. It takes the memory back when it is next used."""
    max_restarts: int = 0
    poll_interrupts: PollInterrupts = lambda: None

    @property
    def has_engine(self) -> bool:
        return not isinstance(self.engine, NoEngine)

    def push(self) -> int:
        """Give the engine the policy's current weights, and return the bytes sent. This wakes a sleeping engine."""
        return self.with_restarts(self._send_weights, needs_weights=False)

    def sleep_engine(self) -> None:
        """Make room for training, until the next `push`."""
        self.with_restarts(partial(self.engine.sleep, self.poll_interrupts), needs_weights=False)

    def during_rollout[T](self, trainer_work: Callable[[], T], pause_generation: Callable[[], None]) -> T:
        """Let the trainer work in the middle of a rollout, as RLPR's reward must."""
        if not self.offloads:
            return trainer_work()
        pause_generation()
        self.sleep_engine()
        result = trainer_work()
        self.push()
        return result

    def with_restarts[T](self, work: Callable[[], T], needs_weights: bool = True, may_pause: bool = False) -> T:
        """Do `work`. If the engine stops it to bring in new servers, give those the weights, and do `work` again.

        An engine does so when it has lost all its servers. With `may_pause`, which is for work that keeps its tokens,
        it also does so when many replacements are ready.
        """
        restarts = 0
        while True:
            try:
                if restarts:
                    if self.offloads:  # A server sizes its cache by the memory that is free when it starts.
                        self.policy.offload(keep_weights=False)
                    self.engine.restart(self.poll_interrupts)
                    if needs_weights:
                        self._send_weights()
                self.engine.may_pause = may_pause and restarts < self.max_restarts
                return work()
            except NeedsWeightsError as error:
                self.poll_interrupts()  # The signal that stops the job may have ended the server.
                if restarts == self.max_restarts:
                    error.args = (f"{error}\nGave up after rollout.max_restarts={restarts}",)
                    raise
                restarts += 1
                if isinstance(error, ServerLostError):
                    _log.warning("%s\nReplacing it, and sending its requests again.", error)
                else:
                    _log.info("Pausing for a weight sync, since %s.", error)
            finally:
                self.engine.may_pause = False

    def _send_weights(self) -> int:
        if self.offloads:
            self.policy.offload(keep_weights=True)
        sent_bytes = self.engine.load_weights(self.policy.weights())
        if self.offloads:
            self.policy.offload(keep_weights=False)
        return sent_bytes
