"""A checkpoint's `state.zip`, which holds the driver's state as JSON and numpy arrays.

It holds no pickles, so opening it runs no code. The zip format checksums each entry.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from megatron_rl.checkpoints.files import Manifest
from moe.durable import replacing
from moe.errors import InputError

MODEL_FORMAT = 1
ADAPTER_FORMAT = 2
"""A checkpoint that holds a LoRA adapter in place of the model."""
MASK_FORMAT = 3
"""A model's or an adapter's checkpoint whose responses may have sampling masks, with log-probs normalised over them.

A reader of the earlier formats would drop the masks, and take those log-probs to be over the whole vocabulary.
"""
FORMAT = MASK_FORMAT
"""The newest format."""
STATE_FILE = "state.zip"
_ARRAY_KEY = "$array"

type State = dict[str, Any]
"""The saved state of one part of a run: values that JSON can hold, and numpy arrays."""
type EvalScore = tuple[float, float]
"""Held-out accuracy and held-out reward. Checkpoints are ranked by the first, and ties by the second."""


class Stateful(Protocol):
    """A part of a run whose state a checkpoint holds."""

    def state(self) -> State:
        """Returns a snapshot that later training does not change."""

    def restore(self, state: State) -> None: ...


class DamagedError(Exception):
    """A checkpoint is incomplete or corrupt. The message says what is wrong with it."""


class CheckpointHeader(BaseModel):
    """What can be known about a checkpoint without loading it."""

    format: int = MODEL_FORMAT
    step: int
    config: dict[str, Any]
    fingerprints: dict[str, str]
    """Hashes of the starting model and of the prompts, by the config key that names each."""
    dtype: str
    score: EvalScore | None = None
    files: Manifest = {}


def oldest_format(has_adapter: bool, has_sampling_masks: bool) -> int:
    """The lowest format that can hold such a checkpoint, so that as many releases as possible read it."""
    if has_sampling_masks:
        return MASK_FORMAT
    return ADAPTER_FORMAT if has_adapter else MODEL_FORMAT


def write_state(checkpoint: Path, header: CheckpointHeader, parts: Mapping[str, State]) -> None:
    with replacing(checkpoint / STATE_FILE) as file, zipfile.ZipFile(file, "w") as archive:

        def write_array_entry(array: np.ndarray) -> dict[str, str]:
            """Gives the array a file of its own, and returns the reference that stands for it in the JSON."""
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
            return {_ARRAY_KEY: name}

        archive.writestr("parts.json", json.dumps(parts, default=write_array_entry))
        archive.writestr("header.json", header.model_dump_json(indent=1))


def read_header(checkpoint: Path) -> CheckpointHeader:
    with _open_archive(checkpoint) as archive:
        fields = json.loads(archive.read("header.json"))
        if fields["format"] > FORMAT:
            raise InputError(f"{checkpoint} has format {fields['format']}, and this megatron-rl reads up to {FORMAT}")
        return CheckpointHeader.model_validate(fields)


def read_parts(checkpoint: Path) -> dict[str, State]:
    """The saved state of each part of the run, by the part's name."""
    with _open_archive(checkpoint) as archive:

        def read_array_entry(fields: dict[str, Any]) -> Any:
            if fields.keys() != {_ARRAY_KEY}:
                return fields
            with archive.open(fields[_ARRAY_KEY]) as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)

        return json.loads(archive.read("parts.json"), object_hook=read_array_entry)


@contextmanager
def _open_archive(checkpoint: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(checkpoint / STATE_FILE) as archive:
            yield archive
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A flipped bit can make zipfile, json or numpy raise almost anything.
        raise DamagedError(f"{STATE_FILE} cannot be read: {error}") from None
