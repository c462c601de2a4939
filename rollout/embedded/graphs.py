"""Captures decode steps as CUDA graphs, and says when a model's cannot be captured."""

from collections.abc import Callable, Hashable
from functools import cached_property

import torch

from moe.architecture import Experts
from moe.products import grouped_kernel_obstacle
from rollout.embedded.decoder import Decoder


def capture_obstacle(decoder: Decoder) -> str | None:
    """Why this model's step would make the host wait on this GPU, if it would."""
    model = decoder.model
    for experts in {spec.mlp for spec in model.layer_specs if isinstance(spec.mlp, Experts)}:
        widths = (model.hidden_size, experts.width)
        if obstacle := grouped_kernel_obstacle(decoder.device, decoder.dtype, experts.count, widths):
            return obstacle
    return None


class CudaGraphs:
    """Graphs that leave all their results in buffers outside them, and so can share their memory."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def run_and_capture(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step` once, and then record it, which runs nothing.

        The run compiles Triton's kernels and gives cuBLAS its workspace on this stream, which a capture must not do.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        pool = next((each.pool() for each in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on allocating and copying, as a checkpoint's writer does.
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            step()
        self._graphs[key] = graph

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()

    def clear(self) -> None:
        """Forget the graphs, because a tensor that they use is about to move."""
        self._graphs.clear()
