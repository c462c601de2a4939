"""A checkpoint's tensors, as any process can read them. They are stored by model part, so no layout shows in them."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from moe.weights import Part

TENSORS = "tensors"
_METADATA_NAMES = {
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"Size", "bfloat16", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.planner": {
        "BytesIOWriteData",
        "SavePlan",
        "TensorWriteData",
        "WriteItem",
        "WriteItemType",
    },
}


def tensor_key(kind: str, part: Part) -> str:
    """Such as `weights/expert_up/3/17`: the role, then any layer and expert."""
    return "/".join(str(each) for each in (kind, *part) if each is not None)


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class TensorReader(dcp.FileSystemReader):
    """torch keeps its index as a pickle. Opening a reader proves that this one holds nothing but torch's records."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint / TENSORS)
        with (checkpoint / TENSORS / ".metadata").open("rb") as file:
            self._index: dcp.Metadata = _PlainDataOnly(file).load()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._index

    def has(self, key: str) -> bool:
        return key in self._index.state_dict_metadata

    def fill(self, targets: Mapping[str, Tensor]) -> None:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is|The argument order of load")
            dcp.load(dict(targets), storage_reader=self, no_dist=True)
