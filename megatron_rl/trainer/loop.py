"""The training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.profiler import record_function

from megatron_rl.config import Config
from megatron_rl.experience.manager import Batch
from megatron_rl.policy.policy import GuardAction
from megatron_rl.tracking.reporter import Reporter
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.metrics import engine_metrics, sample_metrics
from megatron_rl.trainer.performance import Performance
from megatron_rl.trainer.recovery import Recovery, RunState
from rollout.engine import NotFiniteError


class Loop:
    def __init__(
        self,
        config: Config,
        parts: RunState,
        evaluator: Evaluator | None,
        recovery: Recovery,
        reporter: Reporter,
        performance: Performance,
    ) -> None:
        self.config = config
        self.evaluator = evaluator
        self.recovery = recovery
        self.reporter = reporter
        self.performance = performance
        self.progress = parts.progress
        self.policy = parts.policy
        self.rollouts = parts.rollouts
        self.guard = parts.guard
        self.weight_sync = parts.weight_sync

    def run(self) -> None:
        progress = self.progress
        recovery = self.recovery
        with recovery.saving_on_the_way_out():
            self._sync_engine({})
            while progress.unreported or progress.step < self.config.trainer.steps:
                try:
                    if progress.unreported:
                        self._report(progress.unreported)
                    else:
                        self._step(progress.step + 1)
                except NotFiniteError as error:
                    recovery.recover_from(error)
                    self._sync_engine({})
        self.reporter.show_phase("saving")
        recovery.export()

    def _step(self, step: int) -> None:
        metrics: dict[str, float] = {"step": step}
        with self.performance.profiling(step), self._metered(metrics), self._timed("step", metrics):
            with self._timed("rollout", metrics):
                batch = self._generating(lambda: self.rollouts.collect(step, self.recovery.poll_interrupts))
            self.reporter.note_samples(step, batch.samples)
            self.recovery.poll_interrupts(now=True)
            with self._timed("train", metrics):
                self._train(step, batch, metrics)
            if self.rollouts.uses_engine:
                self._sync_engine(metrics)
        metrics |= self.performance.metrics(metrics)

    def _train(self, step: int, batch: Batch, metrics: dict[str, float]) -> None:
        def judge(update: Mapping[str, float]) -> GuardAction:
            self.recovery.before_weights_change()
            return self.guard.judge(step, {**metrics, **update})

        with self.rollouts.during_training():
            if self.weight_sync:
                self.weight_sync.to_trainer()
            mini_batches, estimates = self.policy.compute_advantages(batch.samples)
            metrics |= sample_metrics(batch, mini_batches, self.config.algorithm) | estimates
            report = self.policy.train(mini_batches, judge)
        events = self.guard.close_step(step)
        metrics |= report.metrics | self.rollouts.commit(batch, mini_batches) | {"guard/tripped": len(events)}
        metrics["train/flops"] = self.performance.training_flops(mini_batches, int(metrics["train/updates"]))
        metrics |= self.policy.renew_reference(metrics)
        self.reporter.note_training(step, report.routers, events)
        self.progress.complete(step, metrics)
        if report.verdict == "rollback":
            self.recovery.roll_back()
        elif not report.finite:
            self.recovery.recover_from(NotFiniteError())
        metrics |= self.rollouts.accounts()

    def _report(self, metrics: dict[str, float]) -> None:
        step = self.progress.step
        trainer = self.config.trainer
        evaluator = self.evaluator
        is_due = step in (0, trainer.steps) or (trainer.eval_every and step % trainer.eval_every == 0)
        if evaluator and (is_due or self.rollouts.ends_epoch(step)):
            if step and not self.rollouts.uses_engine:
                self._sync_engine(metrics)
            with self._timed("eval", metrics):
                folder = self.recovery.folder.evaluations / f"step_{step:06}"
                metrics |= self._generating(lambda: evaluator.evaluate(self.recovery.poll_interrupts, folder)).metrics
        self.progress.unreported = None
        if len(metrics) > 1:
            self.reporter.record(metrics)
        self.recovery.after_step(metrics)

    def _generating[T](self, work: Callable[[], T]) -> T:
        return self.weight_sync.persist(work) if self.weight_sync else work()

    def _sync_engine(self, metrics: dict[str, float]) -> None:
        if self.weight_sync:
            with self._timed("sync", metrics):
                self.recovery.before_offload()
                self.weight_sync.to_engine()

    @contextmanager
    def _metered(self, metrics: dict[str, float]) -> Iterator[None]:
        before = self.weight_sync.engine.usage() if self.weight_sync else None
        yield
        if self.weight_sync and before and self.rollouts.uses_engine and self.config.rollout.engine != "replay":
            metrics |= engine_metrics(before, self.weight_sync.engine.usage(), metrics["time/step"])

    @contextmanager
    def _timed(self, phase: str, metrics: dict[str, float]) -> Iterator[None]:
        self.reporter.show_phase(phase)
        start = time.perf_counter()
        try:
            with record_function(phase):
                yield
        finally:
            metrics[f"time/{phase}"] = time.perf_counter() - start
