"""Reads what a run folder holds so far, without disturbing a run that is in progress."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import all_unique

from megatron_rl.config.text import leaves, parse_yaml
from megatron_rl.tracking.records import Records, require_run
from megatron_rl.tracking.sample_groups import Row, spread
from rollout.textfile import read_text

_MAX_EXPERT_LOADS = 12

type Series = dict[int, float | None]
"""A metric's values by step. A value that was not finite is None."""


class Stage(NamedTuple):
    """A stage of a run. A run without stages counts as one stage, which has no name."""

    name: str
    folder: Path
    start: int
    """The number of steps before it."""


@dataclass(frozen=True)
class History:
    """One run's records. The stages of a run are joined, with their steps numbered as the whole run's."""

    name: str
    folder: Path

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted key. It is not validated, so that the config of any release can be shown."""
        path = self.folder / "config.yaml"
        return dict(leaves(parse_yaml(read_text(path), str(path)))) if path.exists() else {}

    @cached_property
    def metrics(self) -> list[Row]:
        return Records(self.folder).rows("metrics")

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def is_finished(self) -> bool:
        return (self.folder / "hf").is_dir()

    @cached_property
    def stage_starts(self) -> dict[str, int]:
        """For each stage that has recorded metrics, the number of steps before it."""
        return {row["stage"]: row["step"] - row["stage_step"] for row in self.metrics if "stage_step" in row}

    @cached_property
    def stages(self) -> list[Stage]:
        """In order. A stage that stopped in its first step has no metrics, and comes after all the recorded steps."""
        folders = {path.name.partition("-")[2]: path for path in sorted(self.folder.glob("stages/[0-9]*-*"))}
        stages = [Stage(name, path, self.stage_starts.get(name, self.last_step)) for name, path in folders.items()]
        return sorted(stages, key=lambda stage: stage.start) or [Stage("", self.folder, 0)]

    @cached_property
    def all_series(self) -> dict[str, Series]:
        by_metric: dict[str, Series] = defaultdict(dict)
        for row in self.metrics:
            for metric, value in row.items():
                if value is None or isinstance(value, (float, int)):
                    by_metric[metric][row["step"]] = value
        return dict(by_metric)

    def series(self, metric: str) -> Series:
        return self.all_series.get(metric, {})

    def unreadable_lines(self) -> int:
        folders = {self.folder, *(stage.folder for stage in self.stages)}
        names = ("metrics", "sample-groups", "warnings")
        return sum(Records(folder).unreadable_lines(name) for folder in folders for name in names)

    def guard_events(self) -> list[Row]:
        return self.rows("guard")

    def expert_loads(self) -> list[Row]:
        return spread(self.rows("routers", _MAX_EXPERT_LOADS), _MAX_EXPERT_LOADS)

    def rows(self, name: str, most: int | None = None) -> list[Row]:
        """The rows of every stage's `NAME.jsonl`, each with its stage's name and the whole run's step."""
        return [
            row | {"step": stage.start + row["step"], "stage": stage.name}
            for stage in self.stages
            for row in Records(stage.folder).rows(name, most)
        ]


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Opens each run. A run is named by its folder's name, or by more of its path if two names are the same."""
    unique = list(dict.fromkeys(require_run(folder).resolve() for folder in folders))
    if all_unique(folder.name for folder in unique):
        return [History(folder.name, folder) for folder in unique]
    shared = os.path.commonpath([folder.parent for folder in unique])
    return [History(str(folder.relative_to(shared)), folder) for folder in unique]
