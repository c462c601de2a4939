"""Reads what a soaked run has left in its folder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from more_itertools import map_reduce

from megatron_rl.checkpoints.store import open_checkpoint

type Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    config: Row
    rows: list[Row]
    """The data, in the order in which it is drawn."""
    journal: list[Row]
    metrics: list[Row]
    routers: list[Row]
    rollouts: dict[int, list[Row]]
    """The saved responses of each step, up to the last checkpoint's."""
    grades: dict[int, list[Row]]
    """What the reward logged in each step. Of a step that was made again, only the last attempt counts."""
    emptied_after: set[int]
    """The steps after which the run said that it had lost its buffer's routes."""
    checkpoints: dict[int, Path]
    last_step: int
    last_parts: dict[str, Any]
    """The driver's state in the last checkpoint."""


def read_evidence(folder: Path) -> Evidence:
    run = folder / "run"
    checkpoints = _by_step(run / "checkpoints", "")
    last_step = max(checkpoints)
    # A run that is stopped before an update has written that step's rollouts, and makes the step again on resuming.
    rollouts = {step: path for step, path in _by_step(run / "rollouts", ".jsonl").items() if step <= last_step}
    output = (folder / "output.log").read_text(errors="replace")
    emptied = re.findall(
        r"(?:with their routes|routes or sampling mask were lost).*?Resuming after step (\d+)", output, re.S
    )
    return Evidence(
        config=yaml.safe_load((folder / "job.yaml").read_text()),
        rows=read_rows(folder / "rows.jsonl"),
        journal=read_rows(folder / "journal.jsonl"),
        metrics=read_rows(run / "metrics.jsonl"),
        routers=read_rows(run / "routers.jsonl"),
        rollouts={step: read_rows(path) for step, path in rollouts.items()},
        grades=_last_attempts(read_rows(folder / "graded.jsonl")),
        emptied_after=set(map(int, emptied)),
        checkpoints=checkpoints,
        last_step=last_step,
        last_parts=open_checkpoint(checkpoints[last_step]).parts,
    )


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _by_step(folder: Path, suffix: str) -> dict[int, Path]:
    names = ((re.fullmatch(rf"step_(\d+){re.escape(suffix)}", path.name), path) for path in sorted(folder.iterdir()))
    return {int(match[1]): path for match, path in names if match}


def _last_attempts(grades: list[Row]) -> dict[int, list[Row]]:
    by_step = map_reduce(grades, lambda grade: grade["step"])
    return {step: [each for each in rows if each["attempt"] == rows[-1]["attempt"]] for step, rows in by_step.items()}
