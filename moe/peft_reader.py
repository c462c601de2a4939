"""Reads the factors of a PEFT adapter. A tensor that the model has no place for is refused by name."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe.errors import ModelError, first_few
from moe.families import family_of, other_tables
from moe.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFolder
from moe.lora import Adapter, MergedReader, target_of
from moe.peft_folder import adapter_folder, read_settings
from moe.peft_format import INNER, KEY_PREFIX, joined_shapes, split, wrappers
from moe.reader import WeightReader
from moe.weights import Part, StoredTensor
from moe.writer import write_merged

_KEY = re.compile(rf"(?:{re.escape(KEY_PREFIX)})?(.+)\.lora_([AB])(?:\.default)?\.weight")
# transformers has had a language model that is published with a vision tower in each of these places.
_LAYERS = re.compile(r"^(?:model|model\.language_model|language_model\.model)\.layers\.")
_FIRST_WITH_EXPERTS_AS_LINEAR = (0, 19, 1)


class PeftReader:
    """Opening it reads only the file's header, and checks each tensor against the model."""

    def __init__(self, source: str, model: ModelFolder) -> None:
        folder = adapter_folder(source)
        self._source = source
        self._path = folder / ADAPTER_WEIGHTS
        self._settings = read_settings(folder)
        self._file = _open_weights(self._path)
        self._keys = self._keys_by_wrapper()
        idle = self._idle_modules(model)
        self.adapter = Adapter(self._adapted_tensors(model, idle), self._settings, source, idle)
        self._check(model)

    def read_factor(self, part: Part) -> Tensor:
        return self._factors[part]

    @cached_property
    def _factors(self) -> dict[Part, Tensor]:
        factors: dict[Part, Tensor] = {}
        for wrapper, stored in wrappers(self.adapter):
            a, b = map(self._file.get_tensor, self._keys[wrapper])
            if self._is_transposed(wrapper, stored):
                a, b = _transposed(a, b, experts=len(stored.by_expert))
            factors |= split(self.adapter, stored, a, b)
        return factors

    def _keys_by_wrapper(self) -> dict[str, tuple[str, str]]:
        """The names in the file of each A and its B."""
        keys = self._file.keys()
        if unknown := [key for key in keys if not _KEY.fullmatch(key)]:
            raise ModelError(f"{self._source} has tensors that are no A or B of a linear layer: {first_few(unknown)}")
        found = {match.groups(): match[0] for match in map(_KEY.fullmatch, keys) if match}
        if not found:
            raise ModelError(f"{self._path} has no tensors")
        for wrapper, letter in found:
            if (wrapper, "A") not in found or (wrapper, "B") not in found:
                raise ModelError(f"{self._source} has {found[wrapper, letter]} without its other factor")
        return {wrapper: (found[wrapper, "A"], found[wrapper, "B"]) for wrapper, _ in found}

    def _idle_modules(self, model: ModelFolder) -> list[str]:
        untrained = family_of(model.config).untrained_modules()
        outside = [wrapper for wrapper in self._keys if wrapper.startswith(untrained)]
        return [wrapper for wrapper in outside if not self._file.get_tensor(self._keys[wrapper][1]).any()]

    def _adapted_tensors(self, model: ModelFolder, idle: list[str]) -> tuple[StoredTensor, ...]:
        known = _known_tensors(model)
        names = {wrapper: self._tensor_name(wrapper, known) for wrapper in self._keys if wrapper not in idle}
        if unknown := [wrapper for wrapper, name in names.items() if _plain_name(name) not in known]:
            raise ModelError(
                f"{self._source} adapts {first_few(unknown)}. An adapter can take only the attention, MLPs, experts "
                f"and routers in the {model.architecture.layers} layers of {model.source}. "
                "If it was made for that model, merge it with PEFT, and give the result as model.path"
            )
        return named_tensors(model, names.values())

    def _tensor_name(self, wrapper: str, known: dict[str, StoredTensor]) -> str:
        """A wrapper's path does not say which of the two tensors of a layer's experts it adapts."""
        module = wrapper.removesuffix(INNER)
        if _plain_name(f"{module}.gate_up_proj") not in known:
            return f"{wrapper}.weight"
        if wrapper != module:
            return f"{module}.gate_up_proj"
        targets = tuple(f".{target}" for target in self._settings.get("target_parameters") or [])
        is_down = module + INNER in self._keys or f".{module}.down_proj".endswith(targets)
        return f"{module}.down_proj" if is_down else f"{module}.gate_up_proj"

    def _check(self, model: ModelFolder) -> None:
        adapter = self.adapter
        if len(adapter.factors) < sum(len(stored.parts) for stored in adapter.tensors):
            raise ModelError(f"{self._source} adapts some matrices twice, under different names")
        for wrapper, stored in wrappers(adapter):
            if wrapper not in self._keys:
                raise ModelError(f"{self._source} lacks the factors of {wrapper}")
            expected = joined_shapes(adapter, stored)
            if self._shapes(wrapper) != expected and not self._is_transposed(wrapper, stored):
                raise ModelError(
                    f"{self._source} does not fit {model.source}: the factors of {stored.name} have the shapes "
                    f"{self._shapes(wrapper)}, where that model and the rank in {ADAPTER_CONFIG} need {expected}"
                )

    def _shapes(self, wrapper: str) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self._file.get_slice(key).get_shape()) for key in self._keys[wrapper])

    def _is_transposed(self, wrapper: str, stored: StoredTensor) -> bool:
        """Older releases of PEFT took every tensor of experts for `[experts, in, out]`, and so exchanged A and B."""
        a, b = joined_shapes(self.adapter, stored)
        if len(stored.shape) != 3 or stored.arrangement.transposed or self._shapes(wrapper) != (b[::-1], a[::-1]):
            return False
        is_square = a == b[::-1]
        version = tuple(map(int, re.findall(r"\d+", str(self._settings.get("peft_version")))[:3]))
        return not is_square or () < version < _FIRST_WITH_EXPERTS_AS_LINEAR


def source_fingerprint(adapter: Adapter) -> str:
    """A hash of the factors in an adapter's source and of their scales, whatever the folder. It checks their values."""
    assert adapter.source
    _require_finite(adapter.source)
    with (adapter_folder(adapter.source) / ADAPTER_WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr(sorted(factors.scale for factors in adapter.factors.values())).encode())
    return digest.hexdigest()


def _require_finite(source: str) -> None:
    file = _open_weights(adapter_folder(source) / ADAPTER_WEIGHTS)
    for factor in filter(None, map(_KEY.fullmatch, file.keys())):
        if not file.get_tensor(factor[0]).float().isfinite().all():
            raise ModelError(f"{source}: the factors of {factor[1]} are not finite")


def _open_weights(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}, which may be cut short: {error}") from None


def _transposed(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The factors of each expert's transposed update."""
    new_a = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
    new_b = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
    return new_a, new_b


def merge_adapter(source: str, model: ModelFolder, target: Path, dtype: torch.dtype | None = None) -> float:
    """As `write_merged`, for a PEFT adapter. The default type is that of the model's embedding."""
    reader = PeftReader(source, model)
    _require_finite(source)
    base = WeightReader(model)
    dtype = dtype or base.dtype
    return write_merged(
        target, model, MergedReader(model, base, reader.adapter, reader.read_factor, dtype), base, dtype
    )


def named_tensors(model: ModelFolder, names: Iterable[str]) -> tuple[StoredTensor, ...]:
    """The model's tensors that have these names in some release of transformers."""
    known = _known_tensors(model)
    return tuple(replace(known[_plain_name(name)], name=name) for name in names)


def _known_tensors(model: ModelFolder) -> dict[str, StoredTensor]:
    tables = [model.table, *other_tables(model.config, model.architecture)]
    return {_plain_name(name): stored for table in tables for name, stored in table.items() if target_of(stored)}


def _plain_name(name: str) -> str:
    return _LAYERS.sub("model.layers.", name)
