"""A checkpoint's `state.zip`: JSON, and arrays in numpy's format. It holds no pickle, and zip checks each entry."""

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

FORMAT = 1
STATE_FILE = "state.zip"
_ARRAY = "$array"

type State = dict[str, Any]
"""What JSON can hold, and arrays."""
type EvalScore = tuple[float, float]
"""Held-out accuracy, then held-out reward."""


class Stateful(Protocol):
    def state(self) -> State:
        """A snapshot, which later work does not change."""

    def restore(self, state: State) -> None: ...


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


class CheckpointHeader(BaseModel):
    format: int = FORMAT
    step: int
    config: dict[str, Any]
    fingerprints: dict[str, str]
    """Of the starting model and the prompts, by the config key that names them."""
    dtype: str
    score: EvalScore | None = None
    files: Manifest = {}


def write_state(checkpoint: Path, header: CheckpointHeader, parts: Mapping[str, State]) -> None:
    with replacing(checkpoint / STATE_FILE) as file, zipfile.ZipFile(file, "w") as archive:

        def store(array: np.ndarray) -> dict[str, str]:
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
            return {_ARRAY: name}

        archive.writestr("parts.json", json.dumps(parts, default=store))
        archive.writestr("header.json", header.model_dump_json(indent=1))


def read_header(checkpoint: Path) -> CheckpointHeader:
    with _opened(checkpoint) as archive:
        fields = json.loads(archive.read("header.json"))
        if fields["format"] > FORMAT:
            raise InputError(f"{checkpoint} has format {fields['format']}, and this megatron-rl reads up to {FORMAT}")
        return CheckpointHeader.model_validate(fields)


def read_parts(checkpoint: Path) -> dict[str, State]:
    with _opened(checkpoint) as archive:

        def fetch(fields: dict[str, Any]) -> Any:
            if fields.keys() != {_ARRAY}:
                return fields
            with archive.open(fields[_ARRAY]) as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)

        parts: dict[str, State] = json.loads(archive.read("parts.json"), object_hook=fetch)
        return parts


@contextmanager
def _opened(checkpoint: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(checkpoint / STATE_FILE) as archive:
            yield archive
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A flipped bit can make zipfile, json or numpy raise almost anything.
        raise DamagedError(f"{STATE_FILE} cannot be read: {error}") from None
