"""Writes one checkpoint at a time, in the background, and without harm to the run if the write fails."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.checkpoints.adapter import AdapterRecord
from megatron_rl.checkpoints.files import Manifest, manifest_of
from megatron_rl.checkpoints.state import (
    CheckpointHeader,
    DamagedError,
    EvalScore,
    State,
    Stateful,
    oldest_format,
    read_header,
    write_state,
)
from megatron_rl.checkpoints.store import Checkpoint, CheckpointStore
from megatron_rl.checkpoints.tensors import TENSORS, VALUES_SUFFIX
from megatron_rl.checkpoints.untrained import SHARED_SUFFIX, save_untrained
from megatron_rl.config import Config, config_tree
from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.lora import announce_adapter
from megatron_rl.utils.errors import TrainingError
from moe.families import family_of
from moe.opening import MODEL_FILES
from moe.writer import write_description

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Draft:
    """A checkpoint whose tensors the ranks are still writing."""

    path: Path
    header: CheckpointHeader
    parts: dict[str, State]
    deadline: float
    on_published: Callable[[], None]


@dataclass
class CheckpointWriter:
    run_spec: RunSpec
    policy: Policy
    folder: RunFolder
    fingerprints: dict[str, str]
    parts: Mapping[str, Stateful]
    """The objects whose state a checkpoint holds, by their names in it."""
    _draft: _Draft | None = None
    _published: Path | None = None
    """The last checkpoint that this writer has made."""
    adapter_record: AdapterRecord | None = field(default=None, init=False)
    """With LoRA, what says which base the adapter belongs to."""

    def __post_init__(self) -> None:
        """Says how the saved model will differ from the starting one. Its files are opened now, while they exist."""
        if self.run_spec.adapter:
            self.adapter_record = AdapterRecord.of(self.run_spec.adapter, self.run_spec.model, self._store.path(0))
        announce_adapter(self.run_spec)
        family = family_of(self.run_spec.model.config)
        if quantization := family.quantization_config:
            _log.info("The %s weights are trained and saved as %s", quantization.format, self.run_spec.dtype_name)
        sizes = {module.rstrip("."): self.policy.untrained.size(module) for module in family.untrained_modules()}
        if modules := [f"{module} ({size / 1e6:.0f}M parameters)" for module, size in sizes.items() if size]:
            _log.info("Not trained, and carried into the export: %s", ", ".join(modules))

    @property
    def _store(self) -> CheckpointStore:
        return self.folder.checkpoints

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, part in self.parts.items():
            if name in checkpoint.parts:
                part.restore(checkpoint.parts[name])
        if self.adapter_record and Config.model_validate(checkpoint.header.config).algorithm.needs_reference:
            self.policy.actors.use_base_as_reference()  # Any other reference is in the checkpoint, and replaces it.
        self.policy.load_tensors(checkpoint)

    def begin(self, step: int, score: EvalScore | None, on_published: Callable[[], None] = lambda: None) -> None:
        """Snapshot the driver's state, and start the ranks writing. They must not change a weight until `finish`."""
        self.finish()
        run_spec = self.run_spec
        header = CheckpointHeader(
            format=oldest_format(self.adapter_record is not None, run_spec.config.needs_sampling_mask),
            step=step,
            config=config_tree(run_spec.config),
            fingerprints=self.fingerprints,
            dtype=run_spec.dtype_name,
            score=score,
        )
        parts = {name: part.state() for name, part in self.parts.items()}
        try:
            self.folder.records.flush()  # A checkpoint ahead of its metrics would leave a gap in them.
            if earlier := self._header_at(step):  # The same weights. Only the buffer has moved on.
                kept = {"files": earlier.files, "score": score or earlier.score}
                write_state(self._store.path(step), header.model_copy(update=kept), parts)
                return
            path = self._store.new_draft()
            (path / TENSORS).mkdir()
            write_description(path / MODEL_FILES, run_spec.model.config, run_spec.dtype, run_spec.model.path)
            if self.adapter_record:
                self.adapter_record.write(path)
            else:
                save_untrained(self.policy.untrained, path, earlier=self._published)
        except OSError as error:
            self._give_up(step, error)
            return
        self.policy.actors.begin_save(path)
        deadline = time.monotonic() + run_spec.config.trainer.timeout_seconds
        self._draft = _Draft(path, header, parts, deadline, on_published)

    def poll(self) -> None:
        """Publish the checkpoint in the making, if the ranks have written it."""
        draft = self._draft
        if draft is None:
            return
        if busy := [rank for rank, done in enumerate(self.policy.actors.has_saved()) if not done]:
            if time.monotonic() > draft.deadline:
                limit = f"trainer.timeout_seconds={self.run_spec.config.trainer.timeout_seconds:g}"
                raise TrainingError(f"rank {busy[0]} did not write its part of {draft.path} within {limit}")
            return
        self._draft = None
        results = self.policy.actors.end_save()
        try:
            self._publish(draft, results)
        except OSError as error:
            self._give_up(draft.header.step, error)

    def finish(self) -> None:
        """Wait until any checkpoint in the making is published."""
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
        if unseen := [name for name in files if not (draft.path / name).is_file()]:
            raise OSError(
                f"a rank wrote {unseen[0]} where the driver cannot see it. All nodes must share the run folder"
            )
        has_checksum = (VALUES_SUFFIX, SHARED_SUFFIX)
        others = (path for path in draft.path.rglob("*") if path.is_file() and path.suffix not in has_checksum)
        files |= manifest_of(draft.path, others)
        write_state(draft.path, draft.header.model_copy(update={"files": files}), draft.parts)
        self._store.publish(draft.header.step)
        self._published = self._store.path(draft.header.step)
        draft.on_published()

    def _give_up(self, step: int, error: OSError) -> None:
        free = shutil.disk_usage(self._store.folder if self._store.folder.exists() else self.folder.path).free
        self._store.remove_partial()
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
