"""Tells from a run's files, with no help from the trainer, how far it has come and what it is doing."""

import json
import os
from pathlib import Path

from .faults import Moment

_TAIL_BYTES = 1 << 14


class Watch:
    """A step writes its rollouts before its update, its routers' row before its sync, and its metrics last."""

    def __init__(self, run: Path) -> None:
        self._run = run

    def step(self) -> int:
        return _last_step(self._run / "metrics.jsonl")

    def saved_step(self) -> int:
        names = [path.name.removeprefix("step_") for path in self._run.glob("checkpoints/step_*")]
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def syncs(self) -> dict[str, int]:
        """How many weight syncs each server has logged, over all its starts."""
        return {log.name: log.read_bytes().count(b"Weight version changed") for log in self._run.glob("logs/engine-*")}

    def phase(self) -> Moment:
        """It holds only while the job is making steps. A save runs beside the next rollout, and is named first."""
        if (self._run / "checkpoints/.draft").exists():
            return "save"
        step = self.step()
        if _last_step(self._run / "routers.jsonl") > step:
            return "sync"
        return "update" if (self._run / f"rollouts/step_{step + 1:06}.jsonl").exists() else "rollout"


def _last_step(path: Path) -> int:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read().split(b"\n")[:-1]  # What follows the last newline is still being written.
    except FileNotFoundError:
        return 0
    return json.loads(lines[-1])["step"] if lines else 0
