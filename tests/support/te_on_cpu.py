"""Runs our module for Transformer Engine on real values, through Megatron's wrapper and the library's own Python.

`python -m tests.support.te_on_cpu` prints the errors against attention over each sequence alone. In fp32 the library
takes its unfused backend, which builds its masks and scores in plain torch. Only two C++ functions need stand-ins.
"""

import json
from itertools import pairwise
from unittest import mock

from benchmarks.rehearsal.driver import load_driver


def pad_sequences(rows, bounds, count, longest):
    padded = rows.new_zeros(count, longest, *rows.shape[1:])
    for own, (start, stop) in zip(padded, pairwise(bounds.tolist()), strict=True):
        own[: stop - start] = rows[start:stop]
    return padded


def join_sequences(padded, bounds, tokens):
    import torch

    return torch.cat([own[:length] for own, length in zip(padded, bounds.diff().tolist(), strict=True)])


def main():
    import sys

    import torch
    import torch.distributed as dist
    from torch.overrides import TorchFunctionMode

    from benchmarks.rehearsal.job import import_gpu_libraries
    from megatron_rl.runtime.devices import known_device
    from tests.support.te_packs import PACKS, attention_errors

    class CudaIsCpu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            return function(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)

    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    import_gpu_libraries(known_device("H100"))
    vars(sys.modules["transformer_engine_torch"]).update(
        convert_thd_to_bshd=pad_sequences, convert_bshd_to_thd=join_sequences
    )
    library = sys.modules["transformer_engine.pytorch.attention.dot_product_attention.backends"]
    unfused = library.UnfusedDotProductAttention.forward

    def unfused_on_cpu(*args, **kwargs):  # Here, since a mode would be off while a part is recomputed.
        with CudaIsCpu():
            return unfused(*args, **kwargs)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        # A rehearsal launches no Triton kernel, so RoPE must stay in plain torch to give values.
        mock.patch("megatron_rl.actor.triton_kernels.runs_on", return_value=False),
        mock.patch.object(library.UnfusedDotProductAttention, "forward", unfused_on_cpu),
    ):
        print(json.dumps({name: attention_errors(name, torch.device("cpu"), torch.float32) for name in PACKS}))


if __name__ == "__main__":
    load_driver()
    main()
