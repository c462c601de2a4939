"""Sends each step's results to the run folder, the screen and Weights & Biases."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megatron_rl.config import Config
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import Watch
from megatron_rl.tracking.routers import LayerFigures, by_layer
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.wandb_log import WandbLog
from rollout.replay import write_samples
from rollout.types import Sample

_log = logging.getLogger(__name__)
_ROUTER_DIGITS = 6


class Reporter:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        display: Display,
        wandb: WandbLog,
        echo: Callable[[Mapping[str, float]], None],
    ) -> None:
        self._config, self._folder, self._display, self._wandb = config, folder, display, wandb
        self._watch, self.show_phase, self._echo = Watch(), display.show_phase, echo
        self._samples: Sequence[Sample] = []
        self._routers: LayerFigures = {}

    def note_samples(self, step: int, samples: Sequence[Sample]) -> None:
        self._samples = samples
        if self._config.rollout.save:
            try:
                write_samples(self._folder.rollout_file(step), samples, routes=self._config.router.replay == "rollout")
            except OSError as error:
                _log.warning("The rollouts of step %d could not be saved: %s", step, error.strerror)

    def note_training(self, step: int, routers: LayerFigures, events: Sequence[Mapping[str, Any]]) -> None:
        self._routers = routers
        if routers:
            layers = {name: values.round(_ROUTER_DIGITS).tolist() for name, values in routers.items()}
            self._folder.records.add("routers", {"step": step, **layers})
        for event in events:
            self._folder.records.add("guard", event)

    def record(self, metrics: Mapping[str, float]) -> None:
        self._folder.records.add("metrics", metrics)
        self._echo(metrics)
        self._wandb.record({**metrics, **by_layer(self._routers)}, self._samples)
        self._display.show_step(metrics)
        if metrics["step"]:
            self._watch.observe(metrics)
