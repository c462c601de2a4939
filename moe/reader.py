"""Reads parts, or slices of parts, from a model's safetensors files."""

import hashlib
from abc import ABC, abstractmethod
from itertools import takewhile

import torch
from torch import Tensor

from moe.dequantize import dequantized
from moe.errors import ModelError, first_few
from moe.families import family_of, other_tables
from moe.folder import ModelFolder
from moe.untrained import UntrainedTensors
from moe.weight_files import LazyTensor, open_tensors
from moe.weights import STACKED, Part, StoredTensor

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
    """A model's weight files. Opening them reads only headers, and checks each tensor against the weight table.

    Quantised tensors are dequantised as they are read, and are left to the caller to round.
    """

    def __init__(self, model: ModelFolder) -> None:
        super().__init__(model)
        self._family = family_of(model.config)
        tensors = open_tensors(model.fetch_weights())
        try:
            tensors = dequantized(tensors, self._family.quantization_config)
        except ModelError as error:
            raise ModelError(f"{model.source}: {error}") from None
        untrained_modules = self._family.untrained_modules()
        self._untrained = {name: each for name, each in tensors.items() if name.startswith(untrained_modules)}
        self._stored = {name: each for name, each in tensors.items() if name not in self._untrained}
        self._table = model.table
        if not model.table.keys() <= self._stored.keys():
            tables = [model.table, *other_tables(model.config, model.architecture)]
            self._table = min(tables, key=lambda table: len(table.keys() ^ self._stored.keys()))
        self.has_other_names = self._table is not model.table
        """Whether the files have other names than the weight table. Only this reader sees those names."""
        self._embedding_name = next(iter(self._table))
        self._check()
        self._locations: dict[Part, tuple[StoredTensor, tuple[int, ...]]] = {}
        """The slice of a tensor that has each part, and that slice's index if the tensor holds several experts."""
        for stored in self._table.values():
            for expert, own in enumerate(stored.by_expert):
                self._locations |= dict.fromkeys(own.parts, (own, () if own is stored else (expert,)))

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the embedding is stored."""
        return _FLOAT_TYPES[self._stored[self._embedding_name].get_dtype()]

    def is_stored_as(self, dtype: torch.dtype) -> bool:
        """Whether a model of this type holds exactly the stored tensors, with none of them converted."""
        if self._model.is_quantized:
            return False
        table = self._table.values()
        return all(_FLOAT_TYPES[self._stored[each.name].get_dtype()] == each.dtype(dtype) for each in table)

    def whole(self, name: str, model_dtype: torch.dtype | None = None) -> Tensor:
        """The tensor with this name in the weight table. With `model_dtype`, in the type that such a model gives it."""
        wanted = self._model.table[name]
        dtype = wanted.dtype(model_dtype) if model_dtype else None
        if name in self._stored:
            return self._stored[name][:].to(dtype=dtype)
        return wanted.join(self.read(part).to(dtype=dtype) for part in wanted.parts)

    def untrained(self) -> UntrainedTensors:
        """The tensors of the family's untrained modules. A model may lack any of them."""
        names = self._family.weight_names
        shared = [names[role] for role in ("embedding", "head") if names[role] in self._model.table]
        copies = {name: of for name, tensor in self._untrained.items() for of in shared if self._equals(tensor, of)}
        return UntrainedTensors({name: each for name, each in self._untrained.items() if name not in copies}, copies)

    def read(self, part: Part, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        stored, expert = self._locations[part]
        tensor = self._stored[stored.name]
        shape = stored.parts[part]
        if stored.arrangement != STACKED:
            return stored.split(tensor[*expert, :])[part][(rows, columns)[: len(shape)]]
        first_row = sum(stored.parts[earlier][0] for earlier in takewhile(part.__ne__, stored.parts))
        start, stop, _ = rows.indices(shape[0])
        return tensor[*expert, *(slice(first_row + start, first_row + stop), columns)[: len(shape)]]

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
        if any(f".layers.{self._model.architecture.layers}." in name for name in unmapped):
            problems.append("num_hidden_layers or num_nextn_predict_layers is too small for them")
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
        """Some writers also store RoPE's frequencies, a shared expert of width 0, or a copy of a tied embedding."""
        if name.endswith("rotary_emb.inv_freq") or 0 in self._stored[name].get_shape():
            return True
        gated = self._stored.get(name.replace("shared_expert_gate", "shared_expert.up_proj"))
        if gated is not None and 0 in gated.get_shape():
            return True
        family = self._family
        is_head = any(name == names.get("head") for names in (family.weight_names, *family.other_names))
        if not is_head or self._embedding_name not in self._stored:
            return False
        return torch.equal(self._stored[name][:], self._stored[self._embedding_name][:])

    def _equals(self, tensor: LazyTensor, name: str) -> bool:
        """Whether a tensor has the values of the one with this name in the weight table."""
        has_shape = tuple(tensor.get_shape()) == self._model.table[name].shape
        return has_shape and torch.equal(tensor[:], self.whole(name))
