"""Reads what a run folder holds so far, without disturbing a run that is in progress."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from more_itertools import all_unique

from megatron_rl.config.text import leaves, parse_yaml
from megatron_rl.config.tracking import ReportConfig
from megatron_rl.tracking.records import Records, require_run
from megatron_rl.tracking.sample_groups import Row, shown_groups, spread
from rollout.textfile import read_text

_MAX_STEPS_SHOWN = 12
"""The most steps for which the report shows samples and expert loads."""
_EVAL_SAMPLES = ReportConfig(groups=6)
_EVAL_RESPONSES = "eval/*/responses"
_FIRST_GROUPS = 16
"""How many groups to read from a step's saved rollouts. The whole file may take gigabytes."""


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
    def is_finished(self) -> bool:
        return (self.folder / "hf").is_dir()

    @cached_property
    def stage_starts(self) -> dict[str, int]:
        """For each stage that has begun, the number of steps before it."""
        return {row["stage"]: row["step"] - row["stage_step"] for row in self.metrics if "stage_step" in row}

    def series(self, metric: str) -> dict[int, float | None]:
        """A metric's values by step. A value that was not finite is None."""
        return {row["step"]: row[metric] for row in self.metrics if isinstance(row.get(metric, ""), float | int | None)}

    def unreadable_lines(self) -> int:
        folders = {self.folder, *self._stage_folders()}
        return sum(Records(each).unreadable_lines(name) for each in folders for name in ("metrics", "sample-groups"))

    def guard_events(self) -> list[Row]:
        return self._joined_rows("guard")

    def expert_loads(self) -> list[Row]:
        return spread(self._joined_rows("routers", _MAX_STEPS_SHOWN), _MAX_STEPS_SHOWN)

    def sample_groups(self) -> list[tuple[int, list[Row]]]:
        """A few training steps, each with the groups of responses to show."""
        steps = [
            (start + step, groups)
            for folder, start in self._stage_folders().items()
            for step, groups in _sample_groups(folder)
        ]
        return spread(steps, _MAX_STEPS_SHOWN)

    def evaluated_groups(self) -> list[tuple[int, list[Row]]]:
        """The steps of the first and the latest evaluation, each with its responses to the same few prompts."""
        files = [
            (start + step, file)
            for folder, start in self._stage_folders().items()
            for step, file in _files_by_step(folder, _EVAL_RESPONSES)
        ]
        return [(step, groups) for step, file in spread(files, 2) if (groups := _evaluated_groups(file))]

    def _joined_rows(self, name: str, most: int | None = None) -> list[Row]:
        return [
            row | {"step": start + row["step"]}
            for folder, start in self._stage_folders().items()
            for row in Records(folder).rows(name, most)
        ]

    def _stage_folders(self) -> dict[Path, int]:
        """Each stage's folder with the number of steps before it. A run without stages counts as one stage."""
        if not self.stage_starts:
            return {self.folder: 0}
        folders = {path.name.partition("-")[2]: path for path in self.folder.glob("stages/*")}
        return {folders[name]: start for name, start in self.stage_starts.items() if name in folders}


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Opens each run. A run is named by its folder's name, or by more of its path if two names are the same."""
    unique = list(dict.fromkeys(require_run(folder).resolve() for folder in folders))
    if all_unique(folder.name for folder in unique):
        return [History(folder.name, folder) for folder in unique]
    shared = os.path.commonpath([folder.parent for folder in unique])
    return [History(str(folder.relative_to(shared)), folder) for folder in unique]


def _sample_groups(run: Path) -> Iterator[tuple[int, list[Row]]]:
    """The groups that a run kept, by step. If it kept none, they come from its saved rollouts, without prompts."""
    if kept := Records(run).rows("sample-groups"):
        yield from ((step, list(rows)) for step, rows in groupby(kept, lambda row: row["step"]))
        return
    for step, file in spread(_files_by_step(run, "rollouts/*"), _MAX_STEPS_SHOWN):
        first = islice(groupby(_graded_rows(file), lambda row: row["group"]), _FIRST_GROUPS)
        if groups := shown_groups([row for _, rows in first for row in rows], ReportConfig(), lambda _: ""):
            yield step, groups


def _evaluated_groups(file: Path) -> list[Row]:
    def prompt(row: Row) -> str:
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])

    def problem(row: Row) -> tuple[str, str]:
        return row["benchmark"], row["place"]

    # Two passes, so that only the rows to show are held in memory.
    chosen = spread(list(dict.fromkeys(map(problem, _graded_rows(file)))), _EVAL_SAMPLES.groups)
    rows = [row | {"group": problem(row)} for row in _graded_rows(file) if problem(row) in chosen]
    return shown_groups(rows, _EVAL_SAMPLES, prompt)


def _files_by_step(run: Path, pattern: str) -> list[tuple[int, Path]]:
    """The files that match a pattern, in order of the step in their path, as in `rollouts/step_000010.jsonl`."""
    files = []
    for file in run.glob(f"{pattern}.jsonl"):
        step = file.relative_to(run).parts[1].removesuffix(".jsonl").removeprefix("step_")
        if step.isdecimal():
            files.append((int(step), file))
    return sorted(files)


def _graded_rows(file: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError, ValueError), file.open("rb") as lines:  # A resuming run may move the file.
        yield from (row for row in map(json.loads, lines) if "response" in row and "reward" in row)
