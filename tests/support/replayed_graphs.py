"""CUDA graphs for CPU tensors. As on a GPU, a replay repeats the recorded operations on the same memory.

So a number that Python computed at the capture stays frozen, and a tensor that has been replaced is still the old one.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Graph(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts
        self._operations = []
        self._overwritten = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        writes = op._schema.is_mutable
        if writes:
            self._overwritten.append((args[0], args[0].clone()))
        result = op(*args, **kwargs)
        assert all(isinstance(each, torch.Tensor) for each in tree_leaves(result)), f"{op} reads a value on the host"
        if writes or not _addresses(result) <= _addresses(args):
            self._operations.append((op, args, kwargs, [] if writes else tree_leaves(result)))
        return result

    @contextmanager
    def capture(self, **_):
        """A capture changes no memory."""
        with self:
            yield
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)
        self._counts["captures"] += 1

    def replay(self):
        self._counts["replays"] += 1
        for op, args, kwargs, outputs in self._operations:
            for output, value in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=False):
                output.copy_(value)

    def pool(self):
        return None


def _addresses(values):
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}


@contextmanager
def graphs_on_the_cpu():
    """Lets an engine with `decoding="graphs"` run here. Yields the counts of `captures` and `replays`."""
    counts = Counter()
    stream = mock.Mock()
    with (
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=lambda: _Graph(counts),
            graph=_Graph.capture,
            Stream=lambda: stream,
            current_stream=lambda: stream,
            stream=nullcontext,
        ),
        # Only torch's operations can be recorded.
        mock.patch("moe.cpu_kernels.build.library", lambda: None),
        # A CPU has the grouped product too, in any type.
        mock.patch("rollout.embedded.decoder.has_grouped_kernel", lambda *_: True),
        mock.patch("rollout.embedded.engine.capture_obstacle", lambda _: None),
    ):
        yield counts
