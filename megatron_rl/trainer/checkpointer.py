"""Saves a run's state: when it is due, in the background, and without harm if the save fails."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.checkpoints.files import Manifest, manifest_of
from megatron_rl.checkpoints.state import (
    CheckpointHeader,
    DamagedError,
    EvalScore,
    State,
    Stateful,
    read_header,
    write_state,
)
from megatron_rl.checkpoints.store import DESCRIPTION, Checkpoint
from megatron_rl.checkpoints.tensors import TENSORS
from megatron_rl.config import config_tree
from megatron_rl.policy.policy import remembered_updates
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.utils.errors import TrainingError
from megatron_rl.workers.group import WorkerGroup
from moe.writer import write_description

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Draft:
    path: Path
    header: CheckpointHeader
    parts: dict[str, State]
    deadline: float


class Checkpointer:
    def __init__(
        self,
        run_spec: RunSpec,
        workers: WorkerGroup,
        folder: RunFolder,
        fingerprints: dict[str, str],
        parts: Mapping[str, Stateful],
        also_keep: Callable[[list[int]], list[int]],
    ) -> None:
        """`also_keep` picks, from the steps that have checkpoints, those that pruning must spare."""
        self._run_spec = run_spec
        self._workers = workers
        self._folder = folder
        self._store = folder.checkpoints
        self._settings = run_spec.config.trainer
        self._fingerprints = fingerprints
        self._parts = parts
        self._also_keep = also_keep
        self._draft: _Draft | None = None
        self._last_time = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, part in self._parts.items():
            if name in checkpoint.parts:
                part.restore(checkpoint.parts[name])
        self._workers.on_ranks("actor.load", checkpoint.path, *remembered_updates(checkpoint.parts["policy"]))

    def is_due(self, step: int, score: EvalScore | None) -> bool:
        every = self._settings.save_every
        minutes = self._settings.save_minutes
        by_time = minutes is not None and time.monotonic() - self._last_time >= 60 * minutes
        if self._settings.keep_best and score and self._beats_all(score):
            return True
        return by_time or bool(step and every and step % every == 0)

    def begin(self, step: int, score: EvalScore | None) -> None:
        """Snapshot the driver's state, and start the ranks writing. They must not change a weight until `finish`."""
        self.finish()
        self._last_time = time.monotonic()
        run_spec = self._run_spec
        config = config_tree(run_spec.config)
        dtype = run_spec.dtype_name
        header = CheckpointHeader(step=step, config=config, fingerprints=self._fingerprints, dtype=dtype, score=score)
        parts = {name: part.state() for name, part in self._parts.items()}
        try:
            self._folder.records.flush()  # A checkpoint ahead of its metrics would leave a gap in them.
            if earlier := self._header_at(step):  # The same weights. Only the pool has moved on.
                kept = {"files": earlier.files, "score": score or earlier.score}
                write_state(self._store.path(step), header.model_copy(update=kept), parts)
                return
            path = self._store.new_draft()
            (path / TENSORS).mkdir()
            write_description(path / DESCRIPTION, run_spec.model.config, run_spec.dtype, run_spec.model.path)
        except OSError as error:
            self._give_up(step, error)
            return
        self._workers.on_ranks("actor.begin_save", path)
        self._draft = _Draft(path, header, parts, time.monotonic() + self._settings.timeout_seconds)

    def poll(self) -> None:
        """Publish the checkpoint in the making, if the ranks have written it."""
        if (draft := self._draft) is None:
            return
        if busy := [rank for rank, done in enumerate(self._workers.on_ranks("actor.has_saved")) if not done]:
            if time.monotonic() > draft.deadline:
                limit = f"trainer.timeout_seconds={self._settings.timeout_seconds:g}"
                raise TrainingError(f"rank {busy[0]} did not write its part of {draft.path} within {limit}")
            return
        self._draft = None
        results = self._workers.on_ranks("actor.end_save")
        try:
            self._publish(draft, results)
        except OSError as error:
            self._give_up(draft.header.step, error)

    def finish(self) -> None:
        self.poll()
        while self._draft:
            time.sleep(_POLL_SECONDS)
            self.poll()

    def _publish(self, draft: _Draft, results: list[Manifest | str]) -> None:
        files: Manifest = {}
        for result in results:
            if isinstance(result, str):
                raise OSError(result)
            files |= result
        for name in (name for name in files if not (draft.path / name).is_file()):
            raise OSError(f"a rank wrote {name} where the driver cannot see it. All nodes must share the run folder")
        others = (path for path in draft.path.rglob("*") if path.is_file() and path.suffix != ".distcp")
        files |= manifest_of(draft.path, others)
        write_state(draft.path, draft.header.model_copy(update={"files": files}), draft.parts)
        self._store.publish(draft.header.step)
        steps = self._store.steps()
        best = self._store.best_step() if self._settings.keep_best else None
        self._store.prune({*steps[: self._settings.keep_checkpoints], best, *self._also_keep(steps)})

    def _give_up(self, step: int, error: OSError) -> None:
        free = shutil.disk_usage(self._store.folder if self._store.folder.exists() else self._folder.path).free
        self._store.tidy()
        _log.warning(
            "Step %d could not be saved to %s, which had %.1f GiB free: %s. Earlier checkpoints are untouched.",
            *(step, self._store.folder, free / 2**30, error.strerror or error),
        )

    def _header_at(self, step: int) -> CheckpointHeader | None:
        try:
            return read_header(self._store.path(step)) if self._store.path(step).exists() else None
        except DamagedError:
            self._store.set_aside(step)
            return None

    def _beats_all(self, score: EvalScore) -> bool:
        return all(score > header.score for header in self._store.headers().values() if header.score)
