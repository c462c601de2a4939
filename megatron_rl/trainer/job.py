"""Starts the ranks, and gives them their job: a run, a sequence of stages or an evaluation."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from megatron_rl.config import Config
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.records import Listener
from megatron_rl.trainer.build import Session
from megatron_rl.trainer.evaluation.standalone import evaluate_standalone
from megatron_rl.trainer.resume import with_earlier_reading
from megatron_rl.trainer.run import train_run
from megatron_rl.trainer.stages import StageRunner, latest_stage
from megatron_rl.utils.errors import RankLostError
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.start import start_workers

_log = logging.getLogger(__name__)


def train(config: Config, listener: Listener = lambda _: None) -> None:
    """Run this process's part of the job. Under torchrun, every rank calls it."""
    if config.trainer.val_only:
        config = latest_stage(config) if config.stages else config
        with_workers(config, lambda session: listener(evaluate_standalone(config, session.workers, session.signals)))
    elif config.stages:
        with_workers(config, lambda session: StageRunner(with_earlier_reading(config), session, listener).run())
    else:
        with_workers(config, lambda session: train_run(with_earlier_reading(config), session, listener))


def with_workers(config: Config, job: Callable[[Session], object]) -> None:
    """Start the ranks, call `job` in the driver, and close the ranks.

    Under Ray, the job begins again when a rank is lost, even while the ranks are starting.
    """
    restarts_left = config.launcher.max_restarts if config.launcher.name == "ray" else 0
    signals = StopSignals()
    while True:
        with ExitStack() as cleanup:
            try:
                if workers := start_workers(config):
                    cleanup.enter_context(closing(workers))
                    display = cleanup.enter_context(Display(config.trainer.steps))
                    job(Session(workers, display, signals))
                return
            except RankLostError as error:
                if not restarts_left:
                    raise
                signals.check()
                restarts_left -= 1
                _log.warning("%s\nRestarting all ranks. After this, %d restarts are left.", error, restarts_left)
