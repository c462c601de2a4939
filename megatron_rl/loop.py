"""The training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.profiler import record_function

from megatron_rl.collapse import Verdict
from megatron_rl.collection.source import Batch
from megatron_rl.config import Config
from megatron_rl.evaluation.evaluator import Evaluator
from megatron_rl.keeper import Keeper, Parts
from megatron_rl.tracking.metrics import engine_metrics, sample_metrics
from megatron_rl.tracking.performance import Performance
from megatron_rl.tracking.reporter import Reporter
from rollout.engine import NotFiniteError


class Loop:
    def __init__(
        self,
        config: Config,
        parts: Parts,
        evaluator: Evaluator | None,
        keeper: Keeper,
        reporter: Reporter,
        performance: Performance,
    ) -> None:
        self.config, self.evaluator, self.keeper = config, evaluator, keeper
        self.reporter, self.performance = reporter, performance
        self.progress, self.policy, self.source = parts.progress, parts.policy, parts.source
        self.guard, self.handover = parts.guard, parts.handover

    def run(self) -> None:
        progress, keeper = self.progress, self.keeper
        with keeper.saving_on_the_way_out():
            self._sync_engine({})
            while progress.unreported or progress.step < self.config.trainer.steps:
                try:
                    if progress.unreported:
                        self._report(progress.unreported)
                    else:
                        self._step(progress.step + 1)
                except NotFiniteError as error:
                    keeper.recover_from(error)
                    self._sync_engine({})
        self.reporter.show_phase("saving")
        keeper.export()

    def _step(self, step: int) -> None:
        metrics: dict[str, float] = {"step": step}
        with self.performance.profiling(step), self._metered(metrics), self._timed("step", metrics):
            with self._timed("rollout", metrics):
                batch = self._generating(lambda: self.source.collect(step, self.keeper.attend))
            self.reporter.note_samples(step, batch.samples)
            self.keeper.attend(now=True)
            with self._timed("train", metrics):
                self._train(step, batch, metrics)
            if self.source.uses_engine:
                self._sync_engine(metrics)
        metrics |= self.performance.metrics(metrics)

    def _train(self, step: int, batch: Batch, metrics: dict[str, float]) -> None:
        def judge(update: Mapping[str, float]) -> Verdict:
            self.keeper.before_weights_change()
            return self.guard.judge(step, {**metrics, **update})

        with self.source.during_training():
            if self.handover:
                self.handover.to_trainer()
            mini_batches, estimates = self.policy.weigh(batch.samples)
            metrics |= sample_metrics(batch, mini_batches, self.config.algorithm) | estimates
            report = self.policy.train(mini_batches, judge)
        events = self.guard.close_step(step)
        metrics |= report.metrics | self.source.settle(batch, mini_batches) | {"guard/tripped": len(events)}
        metrics["train/flops"] = self.performance.training_flops(mini_batches, int(metrics["train/updates"]))
        metrics |= self.policy.renew_reference(metrics)
        self.reporter.note_training(step, report.routers, events)
        self.progress.complete(step, metrics)
        if report.verdict == "rollback":
            self.keeper.roll_back()
        elif not report.finite:
            self.keeper.recover_from(NotFiniteError())
        metrics |= self.source.accounts()

    def _report(self, metrics: dict[str, float]) -> None:
        step, trainer, evaluator = self.progress.step, self.config.trainer, self.evaluator
        is_due = step in (0, trainer.steps) or (trainer.eval_every and step % trainer.eval_every == 0)
        if evaluator and (is_due or self.source.ends_epoch(step)):
            if step and not self.source.uses_engine:
                self._sync_engine(metrics)
            with self._timed("eval", metrics):
                folder = self.keeper.folder.evaluations / f"step_{step:06}"
                metrics |= self._generating(lambda: evaluator.evaluate(self.keeper.attend, folder)).metrics
        self.progress.unreported = None
        if len(metrics) > 1:
            self.reporter.record(metrics)
        self.keeper.after_step(metrics)

    def _generating[T](self, work: Callable[[], T]) -> T:
        return self.handover.persist(work) if self.handover else work()

    def _sync_engine(self, metrics: dict[str, float]) -> None:
        if self.handover:
            with self._timed("sync", metrics):
                self.keeper.before_offload()
                self.handover.to_engine()

    @contextmanager
    def _metered(self, metrics: dict[str, float]) -> Iterator[None]:
        before = self.handover.engine.usage() if self.handover else None
        yield
        if self.handover and before and self.source.uses_engine and self.config.rollout.engine != "replay":
            metrics |= engine_metrics(before, self.handover.engine.usage(), metrics["time/step"])

    @contextmanager
    def _timed(self, phase: str, metrics: dict[str, float]) -> Iterator[None]:
        self.reporter.show_phase(phase)
        start = time.perf_counter()
        try:
            with record_function(phase):
                yield
        finally:
            metrics[f"time/{phase}"] = time.perf_counter() - start
