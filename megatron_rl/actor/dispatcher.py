"""Megatron's all-to-all dispatcher without its two sorts, each of which copies every routed row in each pass.

Megatron sends rows in the order of their ranks, and the experts need them in the order of the experts. Here each local
expert has an all-to-all of its own, so the rows are in the order of local experts, then ranks, on both sides.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class DirectDispatcher(MoEAlltoAllTokenDispatcher):
    """For several local experts that are whole, and a shared expert that runs apart."""

    input_splits: Any
    """The rows that this rank sends, as `[local experts, ranks]`: a tensor, and after Megatron's copy an array."""
    output_splits: Any
    """Likewise, the rows that it receives."""

    def dispatch_preprocess(self, hidden: Tensor, routing_map: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Megatron orders the routed rows by the map's columns."""
        ranks = self.ep_size
        return super().dispatch_preprocess(hidden, _regrouped(routing_map, ranks), _regrouped(gates, ranks))

    def preprocess(self, routing_map: Tensor) -> Tensor:
        tokens_per_expert = super().preprocess(_regrouped(routing_map, self.num_local_experts))
        if self.ep_size > 1:  # Megatron copies these two to the host, in the one wait that a layer has.
            self.input_splits = routing_map.sum(0).view(-1, self.ep_size)
            self.output_splits = self.num_global_tokens_per_local_expert.T.contiguous()
        return tokens_per_expert

    def token_dispatch(self, rows: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        self._wait_for_counts("before_ep_alltoall")
        if self.ep_size == 1:
            return rows, gates
        sent = self.input_splits
        received = self.output_splits
        rows = _Exchange.apply(rows, sent, received, self.ep_group)
        # The gates are few, so one collective between two sorts costs less.
        gates = all_to_all(self.ep_group, _transposed(gates, sent), received.sum(0).tolist(), sent.sum(0).tolist())
        return rows, _transposed(gates, received.T)

    def dispatch_postprocess(self, rows: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._wait_for_counts("before_permutation_2")
        self._wait_for_counts("before_finish")
        return rows, self.tokens_per_expert, gates

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows

    def token_combine(self, rows: Tensor) -> Tensor:
        if self.ep_size == 1:
            return rows
        return _Exchange.apply(rows, self.output_splits, self.input_splits, self.ep_group)

    def _wait_for_counts(self, point: str) -> None:
        """Megatron chooses at which one of its points the host waits."""
        self.tokens_per_expert: Tensor = self._maybe_dtoh_and_synchronize(point, self.tokens_per_expert)


def _regrouped(matrix: Tensor, groups: int) -> Tensor:
    """The columns come in this many groups. Returns the first column of each group, then the second, and so on."""
    return matrix.unflatten(1, (groups, -1)).mT.flatten(1)


def _transposed(values: Tensor, sizes: np.ndarray) -> Tensor:
    """The values come in runs whose sizes are this table's rows. Returns the runs in the order of its columns."""
    runs = values.split(sizes.ravel().tolist())
    columns = sizes.shape[1]
    return torch.cat([run for column in range(columns) for run in runs[column::columns]])


class _Exchange(torch.autograd.Function):
    """One all-to-all for each row of the tables `sent` and `received`. The gradient goes the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: np.ndarray, received: np.ndarray, group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        output = rows.new_empty(int(received.sum()), rows.shape[1])
        sources = rows.contiguous().split(sent.sum(1).tolist())
        targets = output.split(received.sum(1).tolist())
        for call in zip(targets, sources, received.tolist(), sent.tolist(), strict=True):
            dist.all_to_all_single(*call, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(d_output, *ctx.way_back), None, None, None
