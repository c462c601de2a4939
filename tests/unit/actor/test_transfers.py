"""Arrays that travel in one buffer arrive as they left."""

import numpy as np
import pytest
import torch

from megatron_rl.actor.transfers import join_bytes, split_bytes, to_device

RECORDS = np.array([(7, True, [0.5, -2]), (-9, False, [3, 4])], [("a", "i8"), ("b", "?"), ("c", "f2", (2,))])
ARRAYS = [
    *(RECORDS[name] for name in "bca"),  # Strided and unaligned, as a pack's target fields are.
    np.empty((0, 3), np.float32),
    np.arange(1001, dtype=np.int16).reshape(7, 11, 13)[::-1],
    np.array([np.pi]),
]


def assert_arrived(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


@pytest.mark.parametrize("arrays", [ARRAYS, ARRAYS[3:4]], ids=["mixed", "empty"])
def test_joined_arrays_keep_their_values_types_and_shapes(arrays):
    assert_arrived(split_bytes(*join_bytes(arrays), arrays), arrays)


@pytest.mark.gpu
def test_they_reach_a_gpu_without_a_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        tensors = to_device(torch.device("cuda"), *ARRAYS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_arrived(tensors, ARRAYS)
