"""Writes a weight stream as a Hugging Face folder."""

import errno
import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from more_itertools import constrained_batches
from safetensors import SafetensorError
from safetensors.torch import save_file

from moe.durable import flush_to_disk
from moe.errors import InputError
from moe.folder import COMPANION_FILES, INDEX_FILE, SINGLE_FILE, ModelFolder, read_json
from moe.lora import MergedReader
from moe.merge_error import MergeMeter, merge_error
from moe.reader import WeightReader
from moe.remote_code import AUTO_MAP, MODELING_FILE, needs_modeling_file
from moe.tokenizer_files import correct_tokenizer_files
from moe.weights import Bucket

SHARD_BYTES = 2 << 30


def write_model(
    target: Path,
    weights: Iterable[Bucket],
    config: dict[str, Any],
    dtype: torch.dtype,
    companions: Path,
    amend: Callable[[Path], None] = lambda _: None,
) -> None:
    """Write `target` whole or not at all. Other files are copied from `companions`, and `amend` may change them."""
    with drafted(target) as draft:
        write_description(draft, config, dtype, companions)
        amend(draft)
        write_shards(draft, weights)


def export_model(target: Path, weights: Iterable[Bucket], model: ModelFolder, dtype: torch.dtype) -> None:
    """Write a trained model, with tokenizer settings under which transformers encodes and stops as the trainer did."""
    write_model(target, weights, model.config, dtype, model.path, amend=partial(correct_tokenizer_files, model))


def write_plain_copy(model: ModelFolder, target: Path, dtype: torch.dtype | None = None) -> None:
    """Write a model unquantised and under its family's original tensor names, by default in its embedding's type."""
    reader = WeightReader(model)
    dtype = dtype or reader.dtype
    weights = ([(name, reader.whole(name, dtype))] for name in model.table)
    write_model(target, reader.untrained().added_to(weights), model.config, dtype, companions=model.path)


def write_merged(
    target: Path, model: ModelFolder, merged: MergedReader, base: WeightReader, dtype: torch.dtype
) -> float:
    """Write a model with an adapter merged into it, and return the share of the update that `dtype` rounds away.

    The tensors that are never trained come from its base.
    """
    meter = MergeMeter(dtype)
    weights = (
        [(name, stored.join(merged.read(part, meter=meter).to(stored.dtype(dtype)) for part in stored.parts))]
        for name, stored in model.table.items()
    )
    export_model(target, base.untrained().added_to(weights), model, dtype)
    return merge_error([meter.read()])


def copy_model(source: Path, target: Path) -> None:
    """Copy a model whole or not at all."""
    with drafted(target) as draft:
        _copy_companions(source, draft)
        _add_modeling_file(draft)
        for path in [*source.glob("*.safetensors"), *source.glob(INDEX_FILE)]:
            link_or_copy(path, draft / path.name)


def link_or_copy(source: Path, target: Path) -> None:
    """Copy a file that nothing rewrites. Where the file system allows, the copy is a hard link and takes no space."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, which becomes `target` if the block succeeds."""
    require_vacant(target)
    draft = target.absolute().with_name(f".{target.absolute().name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {target}: {error.strerror}") from None
    try:
        yield draft
        flush_to_disk(*draft.rglob("*"), draft)
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_description(target: Path, config: dict[str, Any], dtype: torch.dtype, companions: Path) -> None:
    """Write all of a model's folder but its weights: the config, the tokenizer and any remote code."""
    target.mkdir(exist_ok=True)
    _copy_companions(companions, target)
    _write_json(target / "config.json", _stored_as(config, dtype))
    _add_modeling_file(target)


def _stored_as(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The config of the same model with unquantised weights of this type."""
    fields = {key: value for key, value in config.items() if key != "quantization_config"}
    fields |= dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), str(dtype).removeprefix("torch."))
    if isinstance(config.get("text_config"), dict):
        fields["text_config"] = _stored_as(config["text_config"], dtype)
    return fields


def require_vacant(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not empty. Choose another folder, or remove it")


def _copy_companions(source: Path, target: Path) -> None:
    for pattern in COMPANION_FILES:
        for path in source.glob(pattern):
            if not path.name.endswith(".index.json"):
                copy = target / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)


def _add_modeling_file(folder: Path) -> None:
    """Lets transformers open an upcycled model, including one from a release that wrote no modeling file."""
    config = read_json(folder / "config.json")
    if needs_modeling_file(config):
        shutil.copyfile(MODELING_FILE, folder / MODELING_FILE.name)
        _write_json(folder / "config.json", config | {"auto_map": AUTO_MAP})


def write_shards(folder: Path, weights: Iterable[Bucket], shard_bytes: int | None = None) -> None:
    """Write safetensors files into a folder that has just been made, holding one of them in memory."""
    # Streamed tensors may be views of live parameters.
    copies = (
        (name, tensor.to("cpu", copy=True, memory_format=torch.contiguous_format))
        for bucket in weights
        for name, tensor in bucket
    )
    shard_of: dict[str, int] = {}
    count = 0
    total_bytes = 0
    limit = shard_bytes or SHARD_BYTES
    for shard in constrained_batches(copies, limit, get_len=lambda entry: entry[1].nbytes, strict=False):
        write_tensors(folder / f"{count}.shard", dict(shard))
        shard_of |= {name: count for name, _ in shard}
        total_bytes += sum(tensor.nbytes for _, tensor in shard)
        count += 1
        del shard  # Frees its memory before the next shard fills.
    files = [SINGLE_FILE]
    if count > 1:  # File names hold the number of shards, which is known only now.
        files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        weight_map = {name: files[index] for name, index in shard_of.items()}
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    for index, file in enumerate(files):
        (folder / f"{index}.shard").rename(folder / file)


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Write one safetensors file, into a folder that has just been made."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, f"cannot write the model in {path.parent.parent}: {error}") from None
    # safetensors lets only the owner read its files. The folder's mode shows what the umask allows.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
