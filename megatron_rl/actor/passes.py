"""Runs a model's pipeline stages over packs, with Megatron's schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from megatron_rl.actor.micro_batch import MicroBatch, PackState
from megatron_rl.actor.offload import forget_fp8_weights
from megatron_rl.batching.packs import build_packs
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.runtime.run_spec import RunSpec

type LossFunction = Callable[[MicroBatch, Tensor], tuple[Tensor, Any]]
"""Takes a micro-batch and the head's output, and gives a loss and a result to keep. Only the last stage runs it."""
type TokenValues = list[tuple[np.ndarray, np.ndarray]]
"""Pairs of token indices and figures, for the tokens that a rank reports."""


class PackRunner:
    """The passes that every model on a rank makes, whether it trains or not."""

    def __init__(self, run_spec: RunSpec, device: torch.device, head: Callable[..., Tensor]) -> None:
        """`head` is Megatron's `output_processor`, which turns the last hidden states into a pass's output."""
        self._run_spec = run_spec
        self._device = device
        self._head = head

    def _token_values(self, stages: list[nn.Module], batch: RankBatch) -> TokenValues:
        scored = self._forward(stages, pack_states(batch))
        return [(index.cpu().numpy(), values.cpu().numpy()) for _, index, values in scored if reports_tokens()]

    @torch.no_grad()
    def _forward(
        self, stages: list[nn.Module], mini_batch: Sequence[PackState], field: str = "index"
    ) -> list[tuple[PackState, Tensor, Tensor]]:
        """On the last stage: each pack's state, this field of its targets, and their log-probs or values."""
        return self._run(stages, mini_batch, lambda b, output: (output.sum(), (b.state, b.target(field), output[0])))

    def _micro_batch(self, state: PackState, counts_load: bool = False) -> MicroBatch:
        return MicroBatch(state, self._run_spec.model.architecture, self._device, self._run_spec.dtype, counts_load)

    def _run(
        self,
        stages: list[nn.Module],
        mini_batch: Sequence[PackState],
        loss_function: LossFunction,
        counts_load: bool = False,
    ) -> list[Any]:
        """Run Megatron's schedule over the packs: forward, and backward too where gradients are enabled."""

        def loss_for_megatron(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, Any]:
            loss, result = loss_function(batch, output)
            return loss, torch.zeros((), dtype=torch.int, device=self._device), result

        def forward(queue: Iterator[PackState], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = self._micro_batch(next(queue), counts_load)
            head = {"output_processor": self._head, "output_processor_context": batch}
            output = stage(batch.tokens[None], None, None, packed_seq_params=batch, **head)
            return output, partial(loss_for_megatron, batch)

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


def pack_states(batch: RankBatch) -> list[PackState]:
    return [PackState(pack) for pack in build_packs(batch)]


def reports_tokens() -> bool:
    """Whether this rank reports per-token values. All tensor-parallel ranks compute the same ones."""
    return bool(parallel_state.get_tensor_model_parallel_rank() == 0)
