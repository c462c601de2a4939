"""What a run folder holds so far, read without disturbing the run. A pipeline's stages are joined on its steps."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from megatron_rl.config.text import leaves, parse_yaml
from megatron_rl.config.tracking import ReportConfig
from megatron_rl.tracking.records import Records, require_run
from megatron_rl.tracking.sample_groups import Row, shown_groups, spread
from rollout.textfile import read_text

_SNAPSHOTS = 12
"""Steps whose samples and loads are shown."""
_EVALUATED = ReportConfig(groups=6)
_RESPONSES = "eval/*/responses"
_FIRST_GROUPS = 16
"""Read of a step's saved rollouts, which may take gigabytes."""


@dataclass(frozen=True)
class History:
    name: str
    folder: Path

    @cached_property
    def settings(self) -> dict[str, Any]:
        """As text, so that any release's config shows."""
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
        """The steps before each stage that has begun."""
        return {row["stage"]: row["step"] - row["stage_step"] for row in self.metrics if "stage_step" in row}

    def series(self, metric: str) -> dict[int, float | None]:
        """By step. A figure that was not finite is None."""
        return {row["step"]: row[metric] for row in self.metrics if isinstance(row.get(metric, ""), float | int | None)}

    def unreadable_lines(self) -> int:
        folders = {self.folder, *(own for _, own in self._runs())}
        return sum(Records(own).unreadable_lines(name) for own in folders for name in ("metrics", "sample-groups"))

    def guard_events(self) -> list[Row]:
        return [
            row | {"step": start + row["step"]} for start, own in self._runs() for row in Records(own).rows("guard")
        ]

    def expert_loads(self) -> list[Row]:
        rows = [
            row | {"step": start + row["step"]}
            for start, own in self._runs()
            for row in Records(own).rows("routers", _SNAPSHOTS)
        ]
        return spread(rows, _SNAPSHOTS)

    def sample_groups(self) -> list[tuple[int, list[Row]]]:
        steps = [(start + step, groups) for start, own in self._runs() for step, groups in _sample_groups(own)]
        return spread(steps, _SNAPSHOTS)

    def evaluated_groups(self) -> list[tuple[int, list[Row]]]:
        """Of the first and the latest evaluation. Both have the same prompts."""
        files = [(start + step, file) for start, own in self._runs() for step, file in _by_step(own, _RESPONSES)]
        return [(step, groups) for step, file in spread(files, 2) if (groups := _evaluated_groups(file))]

    def _runs(self) -> Iterator[tuple[int, Path]]:
        if not self.stage_starts:
            yield 0, self.folder
        folders = {path.name.partition("-")[2]: path for path in self.folder.glob("stages/*")}
        yield from ((start, folders[name]) for name, start in self.stage_starts.items() if name in folders)


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Each is named by as much of its path as tells it from the others."""
    unique = list(dict.fromkeys(require_run(folder).resolve() for folder in folders))
    if len({folder.name for folder in unique}) == len(unique):
        return [History(folder.name, folder) for folder in unique]
    shared = os.path.commonpath([folder.parent for folder in unique])
    return [History(str(folder.relative_to(shared)), folder) for folder in unique]


def _sample_groups(run: Path) -> Iterator[tuple[int, list[Row]]]:
    """A run that kept none may have saved its rollouts. Those hold no prompt text."""
    kept = Records(run).rows("sample-groups")
    yield from ((step, list(rows)) for step, rows in groupby(kept, lambda row: row["step"]))
    for step, file in spread([] if kept else _by_step(run, "rollouts/*"), _SNAPSHOTS):
        first = islice(groupby(_graded_rows(file), lambda row: row["group"]), _FIRST_GROUPS)
        if groups := shown_groups([row for _, rows in first for row in rows], ReportConfig(), lambda _: ""):
            yield step, groups


def _evaluated_groups(file: Path) -> list[Row]:
    def prompt(row: Row) -> str:
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])

    def problem(row: Row) -> tuple[str, str]:
        return row["benchmark"], row["place"]

    # Two passes, so that only the rows that are shown are held.
    chosen = spread(list(dict.fromkeys(map(problem, _graded_rows(file)))), _EVALUATED.groups)
    rows = [row | {"group": problem(row)} for row in _graded_rows(file) if problem(row) in chosen]
    return shown_groups(rows, _EVALUATED, prompt)


def _by_step(run: Path, pattern: str) -> list[tuple[int, Path]]:
    files = {file.relative_to(run).parts[1].removesuffix(".jsonl"): file for file in run.glob(f"{pattern}.jsonl")}
    return sorted((int(step), file) for name, file in files.items() if (step := name.removeprefix("step_")).isdecimal())


def _graded_rows(file: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError, ValueError), file.open("rb") as lines:  # A resuming run may move it.
        yield from (row for row in map(json.loads, lines) if "response" in row and "reward" in row)
