"""Opens a folder's safetensors files."""

from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe.errors import ModelError
from moe.folder import INDEX_FILE, SINGLE_FILE, indexed_files


class LazyTensor(Protocol):
    """A tensor in a file, as safetensors gives it. Only indexing reads values."""

    def get_shape(self) -> list[int]: ...

    def get_dtype(self) -> str: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


def open_tensors(folder: Path) -> dict[str, LazyTensor]:
    """Reads only the files' headers. The tensors stay readable if the files are deleted."""
    tensors: dict[str, LazyTensor] = {}
    for path in _weight_files(folder):
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}, which may be missing or cut short: {error}") from None
        for name in file.keys():  # noqa: SIM118 - not a dict
            if name in tensors:
                raise ModelError(f"{folder}: tensor {name} is stored in two files")
            tensors[name] = file.get_slice(name)
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / SINGLE_FILE).exists():
        if not (folder / INDEX_FILE).exists():
            raise ModelError(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Weights must be in safetensors form"
            )
        return [folder / name for name in indexed_files(folder)]
    # An index beside the single file is a leftover, unless it adds files to that one, such as prediction layers.
    try:
        indexed = indexed_files(folder)
    except ModelError:
        indexed = []
    return [folder / name for name in (indexed if SINGLE_FILE in indexed else [SINGLE_FILE])]
