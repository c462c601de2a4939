"""A run's `checkpoints/`. A checkpoint gets its name only once it is whole, and loses it before it is removed."""

import logging
import pickle
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from megatron_rl.checkpoints.files import Manifest, find_damage
from megatron_rl.checkpoints.state import CheckpointHeader, DamagedError, State, read_header, read_parts
from megatron_rl.checkpoints.tensors import TensorReader
from moe.durable import flush_to_disk
from moe.errors import first_few

_log = logging.getLogger(__name__)
_NAME = re.compile(r"step_(\d{6,})")
DESCRIPTION = "model"
"""The model's config and tokenizer, so that a checkpoint exports by itself."""

type Inspect = Callable[[Path, Manifest], list[str]]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: CheckpointHeader
    parts: dict[str, State]


def open_checkpoint(path: Path, inspect: Inspect = find_damage) -> Checkpoint:
    """Reads every byte, so that loading cannot fail halfway."""
    header = read_header(path)
    if damage := inspect(path, header.files):
        raise DamagedError(first_few(damage))
    try:
        TensorReader(path)
    except (OSError, pickle.UnpicklingError) as error:
        raise DamagedError(f"its index of tensors is refused: {error}") from None
    return Checkpoint(path, header, read_parts(path))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._draft = folder / ".draft"
        self._trash = folder / ".trash"

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:06}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step_*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def headers(self) -> dict[int, CheckpointHeader]:
        """Of the checkpoints that have a readable one, newest first."""
        found = {}
        for step in self.steps():
            with suppress(DamagedError):
                found[step] = read_header(self.path(step))
        return found

    def best_step(self) -> int | None:
        scores = {step: header.score for step, header in self.headers().items() if header.score}
        return max(reversed(scores), key=scores.__getitem__, default=None)

    def first_whole(self, steps: Iterable[int], inspect: Inspect = find_damage) -> Checkpoint | None:
        for step in steps:
            try:
                return open_checkpoint(self.path(step), inspect)
            except DamagedError as error:
                _log.warning("The checkpoint %s is damaged: %s", self.path(step), error)
        return None

    def new_draft(self) -> Path:
        self.tidy()
        self._draft.mkdir(parents=True)
        return self._draft

    def publish(self, step: int) -> None:
        flush_to_disk(*self._draft.rglob("*"), self._draft)
        self._draft.rename(self.path(step))
        flush_to_disk(self.folder)

    def prune(self, keep: Collection[int | None]) -> None:
        for step in self.steps():
            if step not in keep:
                self.tidy()
                self.path(step).rename(self._trash)
        self.tidy()

    def set_aside(self, step: int) -> Path:
        """It no longer counts, but the user may still want what is left of it."""
        names = (self.path(step).with_suffix(f".damaged-{number}") for number in count(1))
        return self.path(step).rename(next(name for name in names if not name.exists()))

    def tidy(self) -> None:
        for leftover in (self._draft, self._trash):
            shutil.rmtree(leftover, ignore_errors=True)
