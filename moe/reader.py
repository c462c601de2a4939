"""Reads parts, or slices of parts, from a model's safetensors files."""

import hashlib
from abc import ABC, abstractmethod
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe.errors import ModelError, first_few
from moe.families import other_tables
from moe.folder import ModelFolder, read_json
from moe.weights import STACKED, Part, StoredTensor

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ALL = slice(None)


class PartReader(ABC):
    """A model's stored weights, in any format."""

    def __init__(self, model: ModelFolder) -> None:
        self._model = model

    @abstractmethod
    def read(self, part: Part, rows: slice = _ALL, columns: slice = _ALL) -> Tensor: ...

    def fingerprint(self) -> str:
        """A hash of each tensor's first row. It tells models apart, whatever their folder, format and sharding."""
        digest = hashlib.sha256()
        for name, stored in sorted(self._model.table.items()):
            row = self.read(next(iter(stored.parts)), slice(0, 1))
            digest.update(f"{name}{stored.shape}".encode() + row.float().numpy().tobytes())
        return digest.hexdigest()


class WeightReader(PartReader):
    """A model's weight files. Opening them reads only headers, and checks each tensor against the weight table."""

    def __init__(self, model: ModelFolder) -> None:
        super().__init__(model)
        self._stored: dict[str, Any] = {}
        for path in _weight_files(model.fetch_weights()):
            self._open(path)
        self._table = model.table
        if not model.table.keys() <= self._stored.keys():
            tables = [model.table, *other_tables(model.config, model.architecture)]
            self._table = min(tables, key=lambda table: len(table.keys() ^ self._stored.keys()))
        self.is_fused = self._table is not model.table
        """Whether the files have other names than the weight table. Only this reader sees those names."""
        self._embedding: Any = self._stored.get(next(iter(self._table)))
        self._check()
        self._locations: dict[Part, tuple[StoredTensor, tuple[int, ...]]] = {}
        """The slice of a tensor that has each part, and that slice's index if the tensor holds several experts."""
        for stored in self._table.values():
            for expert, own in enumerate(stored.by_expert):
                self._locations |= dict.fromkeys(own.parts, (own, () if own is stored else (expert,)))

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the embedding is stored."""
        return _FLOAT_TYPES[self._embedding.get_dtype()]

    def is_stored_as(self, dtype: torch.dtype) -> bool:
        """Whether a model of this type holds exactly the stored tensors, with none of them converted."""
        table = self._table.values()
        return all(_FLOAT_TYPES[self._stored[each.name].get_dtype()] == each.dtype(dtype) for each in table)

    def whole(self, name: str) -> Tensor:
        """The tensor that has this name in the model's weight table."""
        if name in self._stored:
            return self._stored[name][:]
        wanted = self._model.table[name]
        return wanted.join([self.read(part) for part in wanted.parts])

    def read(self, part: Part, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        stored, expert = self._locations[part]
        tensor = self._stored[stored.name]
        shape = stored.parts[part]
        if stored.arrangement != STACKED:
            return stored.split(tensor[*expert, :])[part][(rows, columns)[: len(shape)]]
        first_row = sum(stored.parts[earlier][0] for earlier in takewhile(part.__ne__, stored.parts))
        start, stop, _ = rows.indices(shape[0])
        return tensor[*expert, *(slice(first_row + start, first_row + stop), columns)[: len(shape)]]

    def _open(self, path: Path) -> None:
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}, which may be missing or cut short: {error}") from None
        for name in file.keys():  # noqa: SIM118 - not a dict
            if name in self._stored:
                raise ModelError(f"{self._model.source}: tensor {name} is stored in two files")
            self._stored[name] = file.get_slice(name)

    def _check(self) -> None:
        source = self._model.source
        table = self._table
        missing = [name for name in table if name not in self._stored]
        unmapped = [name for name in self._stored if name not in table and not self._is_redundant(name)]
        problems = []
        if missing:
            problems.append(f"missing tensors: {first_few(missing)}")
        if unmapped:
            problems.append(f"tensors that the model has no place for: {first_few(unmapped)}")
        if problems:
            raise ModelError(f"{source} does not match its config.json; {'; '.join(problems)}")
        for name, expected in table.items():
            shape = tuple(self._stored[name].get_shape())
            dtype = self._stored[name].get_dtype()
            if shape != expected.shape:
                raise ModelError(f"{source}: {name} has shape {shape}, but config.json implies {expected.shape}")
            if dtype not in _FLOAT_TYPES:
                raise ModelError(f"{source}: {name} is stored as {dtype}. Only {', '.join(_FLOAT_TYPES)} can be loaded")

    def _is_redundant(self, name: str) -> bool:
        """Some writers also store RoPE's frequencies, or a second copy of a tied embedding."""
        if name.endswith("rotary_emb.inv_freq"):
            return True
        return (
            name == "lm_head.weight"
            and self._embedding is not None
            and torch.equal(self.whole(name), self._embedding[:])
        )


def require_unfused(model: ModelFolder) -> None:
    """Fetches the weights that SGLang is to load. Its Qwen3-MoE would skip fused experts without a word."""
    if WeightReader(model).is_fused:
        raise ModelError(
            f"{model.source} has fused experts, which SGLang may skip. `megatron-rl export` writes a copy without them"
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))]
    raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Weights must be in safetensors form")
