"""Turns a checkpoint into a Hugging Face folder, in one process and without Megatron."""

from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_rl.checkpoints.state import STATE_FILE, DamagedError
from megatron_rl.checkpoints.store import MODEL_FILES, Checkpoint, CheckpointStore, open_checkpoint
from megatron_rl.checkpoints.tensors import TENSORS, TensorReader, tensor_key
from moe.errors import InputError
from moe.opening import open_model
from moe.weights import Bucket, in_buckets
from moe.writer import require_vacant, write_model

_BUCKET_VALUES = 1 << 27


def export(source: Path, target: Path, dtype_name: str | None, best: bool) -> Path:
    """Exports a checkpoint, or a run folder's newest or best one. Returns the path of the checkpoint that it used."""
    require_vacant(target)
    checkpoint = choose_checkpoint(source, best)
    write_checkpoint(checkpoint, target, dtype_name)
    return checkpoint.path


def write_checkpoint(checkpoint: Checkpoint, target: Path, dtype_name: str | None) -> None:
    """Writes a checkpoint's weights to `target` as a Hugging Face model, by default in the run's dtype."""
    model = open_model(checkpoint.path.absolute() / MODEL_FILES)
    reader = TensorReader(checkpoint.path)
    dtype = getattr(torch, dtype_name or checkpoint.header.dtype)

    def weights() -> Iterator[Bucket]:
        for bucket in in_buckets(model.table, _BUCKET_VALUES):
            tensors = {stored.name: torch.empty(stored.shape, dtype=stored.dtype(dtype)) for stored in bucket}
            # The checkpoint stores model parts, which are read straight into views of the Hugging Face tensors.
            views = {
                tensor_key("weights", part): view
                for stored in bucket
                for part, view in stored.split(tensors[stored.name]).items()
            }
            reader.fill(views)
            yield list(tensors.items())

    write_model(target, weights(), model.config, dtype, companions=model.path)


def choose_checkpoint(source: Path, best: bool) -> Checkpoint:
    """Opens `source` if it is a checkpoint. Of a run folder, opens the newest intact checkpoint or the best one."""
    if (source / STATE_FILE).exists() or (source / TENSORS).exists():
        if best:
            raise InputError(f"--best chooses among a run's checkpoints, but {source} is one checkpoint")
        try:
            return open_checkpoint(source)
        except DamagedError as error:
            raise InputError(f"the checkpoint {source} is damaged: {error}") from None
    stages = [path.parent for path in source.glob("stages/[0-9]*-*/checkpoints") if CheckpointStore(path).steps()]
    # Of a run with stages, take the last that has a checkpoint. Their folders are named NUMBER-NAME.
    source = max(stages, key=lambda path: (path.name.index("-"), path.name), default=source)
    store = CheckpointStore(source / "checkpoints" if (source / "checkpoints").is_dir() else source)
    steps = store.steps()
    if not steps:
        raise InputError(f"{source} is neither a checkpoint nor a run folder that has one")
    if best:
        step = store.best_step()
        if step is None:
            raise InputError(f"no checkpoint in {store.folder} was evaluated, so none is the best")
        steps = [step]
    if checkpoint := store.first_intact(steps):
        return checkpoint
    raise InputError(f"{store.folder} has no whole checkpoint to export")
