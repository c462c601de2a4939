"""A step's speed and memory, and the profiler's traces."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from megatron_rl.batching.rank_batches import Example, lengths_of
from megatron_rl.runtime.devices import find_device
from megatron_rl.runtime.flops import TRAINING_PASSES, Costs
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.group import WorkerGroup

_log = logging.getLogger(__name__)


class Performance:
    def __init__(self, run_spec: RunSpec, workers: WorkerGroup, traces: Path) -> None:
        self._config = run_spec.config
        self._workers = workers
        self._traces = traces
        self._costs = Costs.of(run_spec.model.architecture)
        self._share_prompts = run_spec.packing.share_prompts
        device = find_device(run_spec.hardware.name) if run_spec.dtype == torch.bfloat16 else None
        self._peak_teraflops = self._config.trainer.peak_teraflops or (device.teraflops if device else None)
        if (highest := max(self._config.trainer.profile_ranks, default=0)) >= workers.ranks:
            raise ConfigError(f"trainer.profile_ranks has {highest}, but the last rank is {workers.ranks - 1}")

    def training_flops(self, mini_batches: Sequence[Sequence[Example]], updates: int) -> float:
        """The policy's updates alone. Recomputation, the reference and the critic are overhead."""
        once = [
            self._costs.forward(lengths_of(examples), self._share_prompts, sum(each.length for each in examples))
            for examples in mini_batches
        ]
        return TRAINING_PASSES * sum(once[update % len(once)] for update in range(updates))

    def metrics(self, step: Mapping[str, float]) -> dict[str, float]:
        teraflops = step["train/flops"] / 1e12 / step["time/train"] / self._workers.ranks
        metrics = {
            "perf/tokens_per_second": step["train/tokens"] / step["time/step"],
            "perf/train_tokens_per_second": step["train/tokens"] / step["time/train"],
            "perf/teraflops": teraflops,
            "perf/peak_memory_gib": max(self._workers.on_ranks("peak_memory")) / 2**30,
        }
        rollout = self._config.rollout
        if "rollout/tokens" in step and rollout.engine != "replay" and not rollout.runs_ahead:
            metrics["perf/rollout_tokens_per_second"] = step["rollout/tokens"] / step["time/rollout"]
        return metrics | ({"perf/mfu": teraflops / self._peak_teraflops} if self._peak_teraflops else {})

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        settings = self._config.trainer
        ranks = range(self._workers.ranks)
        if step not in settings.profile_steps:
            yield
            return
        self._workers.call("tracer.start", [(rank in settings.profile_ranks,) for rank in ranks])
        try:
            yield
        finally:
            if self._workers.in_step:
                paths = [(self._traces / f"step_{step:06}-rank{rank}.json",) for rank in ranks]
                for message in filter(None, self._workers.call("tracer.stop", paths)):
                    _log.info(message)
