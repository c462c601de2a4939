"""One rank's share of a model in training: its stages and its optimizer. The actor and the critic are both one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from megatron_rl.actor import weights
from megatron_rl.actor.micro_batch import MicroBatch, PackState
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.offload import OffloadedTensors, forget_fp8_weights
from megatron_rl.actor.optimizer import Optimizer, wrap_data_parallel
from megatron_rl.algorithms.totals import combine
from megatron_rl.batching.packs import build_packs
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import WeightReader

type Finish = Callable[[MicroBatch, Tensor], tuple[Tensor, Any]]
"""A micro-batch and the head's output, to a loss and a result to keep. Runs on the last stage only."""
type TokenValues = list[tuple[np.ndarray, np.ndarray]]
"""Pairs of token indices and figures, for the tokens that a rank reports."""


class Network:
    def __init__(
        self, run_spec: RunSpec, device: torch.device, head: Callable[..., Tensor], reader: WeightReader
    ) -> None:
        self._run_spec = run_spec
        self._device = device
        self._head = head
        self._bare_stages = build_stages(run_spec, device)
        self._held = weights.parameter_slices(self._bare_stages, run_spec)
        weights.load(self._held, reader)
        for held_slice in self._held:
            if held_slice.piece.part in run_spec.frozen:
                held_slice.parameter.requires_grad_(False)
        self._stages = wrap_data_parallel(self._bare_stages, run_spec)
        self._optimizer = Optimizer(self._stages, run_spec)
        self._weight_shelf = OffloadedTensors()
        self._state_shelf = OffloadedTensors()
        self._gradient_shelf = OffloadedTensors(keep_values=False)

    def close(self) -> None:
        """Megatron's gradient hooks tie each wrapper into a cycle through autograd, which Python cannot collect."""
        for stage in self._stages:
            vars(stage).clear()

    def is_finite(self) -> bool:
        weights = [weight.detach() for stage in self._stages for weight in stage.parameters() if weight.requires_grad]
        return not weights or bool(torch.stack([each.sum(dtype=torch.float32) for each in weights]).isfinite().all())

    def _shelve(self, keep_weights: bool, others: Sequence[Tensor] = ()) -> None:
        own = [parameter for stage in self._stages for parameter in stage.parameters()]
        self._gradient_shelf.put(self._optimizer.gradients())
        self._state_shelf.put([*self._optimizer.state(), *others], but=own)
        if not keep_weights:
            self._weight_shelf.put(own)

    def _unshelve(self, gradients: bool) -> None:
        for shelf in (self._weight_shelf, self._state_shelf, *[self._gradient_shelf] * gradients):
            shelf.take()

    def _gradient(self, mini_batch: Sequence[PackState], finish: Finish) -> tuple[float, dict[str, float]]:
        """Returns its norm, and sums that the driver adds over ranks."""
        self._optimizer.zero_grad()
        results = self._run(self._stages, mini_batch, finish)
        reported = results if reports_tokens() else []
        sums = combine({name: value.item() for name, value in result.items()} for result in reported)
        return self._optimizer.gradient_norm(), sums

    def _scores(self, stages: list[nn.Module], share: RankBatch) -> TokenValues:
        scored = self._score(stages, pack_states(share))
        return [(index.cpu().numpy(), values.cpu().numpy()) for _, index, values in scored if reports_tokens()]

    @torch.no_grad()
    def _score(
        self, stages: list[nn.Module], mini_batch: Sequence[PackState], field: str = "index"
    ) -> list[tuple[PackState, Tensor, Tensor]]:
        """On the last stage: each pack's notes, this field of its targets, and their log-probs or values."""
        return self._run(stages, mini_batch, lambda b, output: (output.sum(), (b.state, b.target(field), output[0])))

    def _micro_batch(self, state: PackState) -> MicroBatch:
        return MicroBatch(state, self._run_spec.model.architecture, self._device, self._run_spec.dtype)

    def _run(self, stages: list[nn.Module], mini_batch: Sequence[PackState], finish: Finish) -> list[Any]:
        """Run Megatron's schedule over the packs: forward, and backward too where gradients are enabled."""

        def loss_function(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, Any]:
            loss, result = finish(batch, output)
            return loss, torch.zeros((), dtype=torch.int, device=self._device), result

        def forward(queue: Iterator[PackState], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = self._micro_batch(next(queue))
            head = {"output_processor": self._head, "output_processor_context": batch}
            output = stage(batch.tokens[None], None, None, packed_seq_params=batch, **head)
            return output, partial(loss_function, batch)

        results: list[Any] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(mini_batch) for _ in stages],
            model=stages,
            num_microbatches=len(mini_batch),
            seq_length=self._run_spec.packing.pack_multiple,  # Unused: stages tell each other each pack's length.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        forget_fp8_weights(stages)
        for stage in stages:  # A stage after the first would keep its last input, with that input's gradient.
            unwrap_model(stage).set_input_tensor(None)
        return results


def pack_states(share: RankBatch) -> list[PackState]:
    return [*map(PackState, build_packs(share))]


def reports_tokens() -> bool:
    """All tensor ranks compute the same per-token values."""
    return bool(parallel_state.get_tensor_model_parallel_rank() == 0)
