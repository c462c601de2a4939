"""Sends host arrays to a rank's device, without making the host wait for the work that is queued there."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.batching.planning import round_up

_ALIGNMENT = 256  # As CUDA aligns an allocation, which kernels assume of their inputs.


def to_device(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Copies of the arrays. On a GPU they travel together, and are views of one buffer."""
    if device.type == "cpu":
        return [torch.from_numpy(array.copy()) for array in arrays]
    joined, starts = join_bytes(arrays)
    # Only a copy from pinned memory is sure not to block. torch keeps that memory until the copy has been made.
    pinned = torch.empty(len(joined), dtype=torch.uint8, pin_memory=True).copy_(joined)
    return split_bytes(pinned.to(device, non_blocking=True), starts, arrays)


def join_bytes(arrays: Sequence[NDArray[Any]]) -> tuple[Tensor, list[int]]:
    """The arrays' bytes in one tensor, and where each array starts in it."""
    *starts, size = accumulate((round_up(array.nbytes, _ALIGNMENT) for array in arrays), initial=0)
    joined = np.zeros(max(size, _ALIGNMENT), np.uint8)  # An empty one would have no strides to view it by.
    for start, array in zip(starts, arrays, strict=True):
        joined[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return torch.from_numpy(joined), starts


def split_bytes(joined: Tensor, starts: Sequence[int], like: Sequence[NDArray[Any]]) -> list[Tensor]:
    """The inverse of `join_bytes`, as views."""
    views = []
    for start, array in zip(starts, like, strict=True):
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        views.append(joined[start : start + array.nbytes].view(dtype).view(array.shape))
    return views
