"""The training loop."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.algorithms.weighting import weigh
from megatron_rl.collection.source import Source
from megatron_rl.config import Config
from megatron_rl.evaluation import Evaluator
from megatron_rl.handover import Handover
from megatron_rl.policy import Policy
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import Watch
from megatron_rl.tracking.metrics import engine_metrics, sample_metrics
from megatron_rl.tracking.routers import LayerFigures, by_layer
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.wandb_log import WandbLog
from moe.errors import EngineError
from rollout.replay import write_samples
from rollout.types import Sample

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Loop:
    config: Config
    policy: Policy
    source: Source
    handover: Handover | None
    evaluator: Evaluator | None
    folder: RunFolder
    display: Display
    wandb: WandbLog
    updates: int = 0
    samples: list[Sample] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    routers: LayerFigures = field(default_factory=dict)

    def run(self) -> None:
        with _interrupt_between_steps() as interrupted:
            try:
                self._steps(interrupted)
            except Exception:
                self._rescue_model()
                raise
            if self.updates < self.config.trainer.steps:
                self._rescue_model()
                raise KeyboardInterrupt
            self.display.show_phase("saving")
            self._export(self.folder.final_model)
        _log.info("Saved the model to %s", self.folder.final_model)

    def _steps(self, interrupted: threading.Event) -> None:
        trainer, watch = self.config.trainer, Watch()
        self._sync_engine()
        if self.evaluator:
            with self._reported(0):
                self._evaluate()
        for step in range(1, trainer.steps + 1):
            if interrupted.is_set():
                return
            with self._reported(step):
                with self._metered(), self._timed("step"):
                    self._step(step)
                if step == trainer.steps or (trainer.eval_every and step % trainer.eval_every == 0):
                    self._evaluate()
            watch.observe(self.metrics)

    def _step(self, step: int) -> None:
        config = self.config
        with self._timed("rollout"):
            batch = self.source.collect(step)
        self.samples = batch.samples
        if config.rollout.save:
            write_samples(self.folder.rollout_file(step), batch.samples, routes=config.router.replay == "rollout")
        with self._timed("train"), self.source.during_training():
            if self.handover:
                self.handover.to_trainer()
            mini_batches = weigh(batch.samples, config.algorithm)
            trained, self.routers = self.policy.train(mini_batches)
            self.updates = step
            self.metrics |= sample_metrics(batch.groups, mini_batches, config.algorithm) | trained
        self.metrics |= self.source.settle(batch, mini_batches)
        self._sync_engine()

    def _sync_engine(self) -> None:
        if self.handover:
            with self._timed("sync"):
                self.handover.to_engine()

    def _evaluate(self) -> None:
        if self.evaluator:
            with self._timed("eval"):
                self.metrics |= self.evaluator.evaluate()

    def _export(self, target: Path) -> None:
        if self.handover:
            with suppress(EngineError):  # A dead engine holds no memory, and must not cost us the model.
                self.handover.to_trainer()
        self.policy.export(target)

    def _rescue_model(self) -> None:
        if self.updates:
            target = self.folder.rescued_model(self.updates)
            try:
                self._export(target)
                _log.warning("The run stopped early. Saved the model after step %d to %s", self.updates, target)
            except Exception as error:
                _log.warning("The run stopped early, and its model could not be saved: %s", error)

    @contextmanager
    def _reported(self, step: int) -> Iterator[None]:
        self.metrics = {"step": step}
        try:
            yield
        finally:
            # An update that was made is on record even if the evaluation after it fails.
            if self.updates == step:
                self.folder.record(self.metrics, self.routers)
                self.wandb.record(self.metrics | by_layer(self.routers), self.samples)
                self.display.show_step(self.metrics)

    @contextmanager
    def _metered(self) -> Iterator[None]:
        before = self.handover.engine.usage() if self.handover else None
        yield
        if self.handover and before and self.config.rollout.engine != "replay":
            self.metrics |= engine_metrics(before, self.handover.engine.usage(), self.metrics["time/step"])

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self.display.show_phase(phase)
        start = time.perf_counter()
        yield
        self.metrics[f"time/{phase}"] = time.perf_counter() - start


@contextmanager
def _interrupt_between_steps() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event: stopping inside an update would leave half-changed weights."""
    interrupted = threading.Event()

    def on_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _log.warning("Finishing this step, then saving the model. Press Ctrl-C again to quit without saving.")

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
