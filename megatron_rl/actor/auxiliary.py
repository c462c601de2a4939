"""One rank of a model that learns beside the policy, in its layout, and with an optimizer of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.actor.checkpoint import RankState
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.network import Network
from megatron_rl.actor.passes import TokenValues, pack_states
from megatron_rl.actor.shared_base import SharedBase
from megatron_rl.algorithms.totals import Metrics
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader


class AuxiliaryModel(Network, ABC):
    def __init__(
        self,
        run_spec: RunSpec,
        device: torch.device,
        head: Callable[..., Tensor],
        reader: PartReader,
        shared: SharedBase | None,
    ) -> None:
        super().__init__(run_spec, device, head, reader, shared)
        self._state = RankState(run_spec, self._slices, [], self._optimizer, [])

    def state(self) -> RankState:
        self._wake(gradients=False)
        return self._state

    def offload(self) -> None:
        self._offload(keep_weights=False)

    def values(self, batch: RankBatch) -> TokenValues:
        """The head's first output for each target."""
        self._offloaded_weights.restore()
        return self._token_values(self._stages, batch)

    def update(self, batch: RankBatch, rate: float) -> tuple[float, Metrics]:
        """Returns the gradient's norm, and sums for the metrics. A gradient that is not finite is dropped."""
        self._wake(gradients=True)
        norm, sums = self._forward_backward(pack_states(batch), self._loss)
        if math.isfinite(norm):
            self._optimizer.step(rate)
        return norm, sums

    @abstractmethod
    def _loss(self, batch: MicroBatch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]: ...
