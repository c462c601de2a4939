"""Turns a checkpoint into a Hugging Face folder, in one process and without Megatron."""

from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_rl.checkpoints.state import STATE_FILE, DamagedError
from megatron_rl.checkpoints.store import DESCRIPTION, Checkpoint, Store, open_checkpoint
from megatron_rl.checkpoints.tensors import TENSORS, TensorReader, tensor_key
from moe.errors import InputError
from moe.opening import open_model
from moe.weights import Bucket, in_buckets
from moe.writer import require_vacant, write_model

_BUCKET_VALUES = 1 << 27


def export(source: Path, target: Path, dtype_name: str | None, best: bool) -> Path:
    """`source` is a checkpoint, or a run's folder. Returns the checkpoint that was used."""
    require_vacant(target)
    checkpoint = choose_checkpoint(source, best)
    write_checkpoint(checkpoint, target, dtype_name)
    return checkpoint.path


def write_checkpoint(checkpoint: Checkpoint, target: Path, dtype_name: str | None) -> None:
    model = open_model(checkpoint.path.absolute() / DESCRIPTION)
    reader = TensorReader(checkpoint.path)
    dtype: torch.dtype = getattr(torch, dtype_name or checkpoint.header.dtype)

    def weights() -> Iterator[Bucket]:
        for bucket in in_buckets(model.table.values(), _BUCKET_VALUES):
            tensors = {stored.name: torch.empty(stored.shape, dtype=stored.dtype(dtype)) for stored in bucket}
            parts = (item for stored in bucket for item in stored.split(tensors[stored.name]).items())
            reader.fill({tensor_key("weights", part): view for part, view in parts})
            yield list(tensors.items())

    write_model(target, weights(), model.config, dtype, companions=model.path)


def choose_checkpoint(source: Path, best: bool) -> Checkpoint:
    if (source / STATE_FILE).exists() or (source / TENSORS).exists():
        if best:
            raise InputError(f"--best chooses among a run's checkpoints, but {source} is one checkpoint")
        try:
            return open_checkpoint(source)
        except DamagedError as error:
            raise InputError(f"the checkpoint {source} is damaged: {error}") from None
    staged = [path.parent for path in source.glob("stages/[0-9]*-*/checkpoints") if Store(path).steps()]
    source = max(staged, key=lambda path: (path.name.index("-"), path.name), default=source)  # The last stage.
    store = Store(source / "checkpoints" if (source / "checkpoints").is_dir() else source)
    if not (steps := store.steps()):
        raise InputError(f"{source} is neither a checkpoint nor a run folder that has one")
    if best:
        if (step := store.best_step()) is None:
            raise InputError(f"no checkpoint in {store.folder} was evaluated, so none is the best")
        steps = [step]
    if checkpoint := store.first_whole(steps):
        return checkpoint
    raise InputError(f"{store.folder} has no whole checkpoint to export")
