"""Sends each step's results to the run folder, the screen and the trackers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.config import Config
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import HealthMonitor
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.routers import RouterStats, by_layer
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.sample_groups import Row
from megatron_rl.tracking.sample_selector import SampleSelector
from megatron_rl.tracking.tensorboard_log import TensorBoardLog
from megatron_rl.tracking.wandb_log import WandbLog
from megatron_rl.utils.extras import require
from rollout.replay import write_samples
from rollout.types import Sample

_log = logging.getLogger(__name__)
_ROUTER_DIGITS = 6


def check_trackers(config: Config) -> None:
    _ = config.wandb.is_on  # Refuses a bad USE_WANDB.
    if config.tensorboard.enabled:
        require("tensorboard", "tensorboard.enabled")


class Reporter:
    def __init__(
        self, config: Config, folder: RunFolder, display: Display, tokenizer: Tokenizer | None, listener: Listener
    ) -> None:
        self._config = config
        self._folder = folder
        self._display = display
        self._selector = SampleSelector(config, tokenizer)
        self._wandb = WandbLog(config, self._selector)
        self._tensorboard = TensorBoardLog(config)
        self._health = HealthMonitor()
        self._listener = listener
        self._samples: Sequence[Sample] = []
        self._groups: list[Row] = []
        self._routers: RouterStats = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier = self._folder.records.rows("metrics")
        with self._wandb.running(earlier), self._tensorboard.running(earlier):
            yield

    def record_samples(self, step: int, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._groups = self._selector.groups(step, samples)
        for group in self._groups:
            self._folder.records.add("sample-groups", {"step": step, **group})
        if self._config.rollout.save:
            try:
                write_samples(self._folder.rollout_file(step), samples, routes=self._config.router.replay == "rollout")
            except OSError as error:
                _log.warning("The rollouts of step %d could not be saved: %s", step, error.strerror)

    def record_update(self, step: int, routers: RouterStats, events: Sequence[Mapping[str, Any]]) -> None:
        self._routers = routers
        if routers:
            layers = {name: values.round(_ROUTER_DIGITS).tolist() for name, values in routers.items()}
            self._folder.records.add("routers", {"step": step, **layers})
        for event in events:
            self._folder.records.add("guard", event)

    def evaluation_folder(self, step: int) -> Path:
        return self._folder.evaluations / f"step_{step:06}"

    def record_metrics(self, metrics: Metrics) -> None:
        if metrics.keys() == {"step"}:  # Step 0, with nothing to evaluate.
            return
        self._folder.records.add("metrics", metrics)
        scalars = {**metrics, **by_layer(self._routers)}
        self._wandb.record(scalars, self._samples)
        self._tensorboard.record(scalars, self._groups)
        self._display.show_step(metrics)
        self._listener(metrics)
        if metrics["step"]:
            self._health.observe(metrics)
