"""Reads the start of a config's data files before torch is imported, so that a damaged file is refused at once."""

import logging
import time
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.config.data import DataSource
from megatron_rl.config.stages import stage_configs
from megatron_rl.data.dataset import RowReader
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.data.problems import read_problems

_SECONDS = 1.0


def read_first_rows(config: Config) -> None:
    """Raises what the full reading would raise, as far as it gets in a moment. Bad rows and warnings wait for that."""
    deadline = time.monotonic() + _SECONDS
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        for stage in stage_configs(config):
            for source, read in _sources(stage):
                # A pipe can be read only once, and a hub data set would have to be downloaded.
                if time.monotonic() < deadline and Path(source.path).is_file():
                    for _ in read(source, stage.data):
                        if time.monotonic() > deadline:
                            return
    finally:
        logging.disable(silenced)


def _sources(config: Config) -> list[tuple[DataSource, RowReader]]:
    """The sources that the config's job reads, the held-out ones first, since they are short."""
    sources: list[tuple[DataSource, RowReader]] = [(source, read_problems) for source in config.data.eval]
    if config.rollout.engine != "replay" and not config.trainer.val_only:
        read = read_demonstrations if config.is_supervised else read_problems
        sources += [(source, read) for source in config.data.train]
    return sources
