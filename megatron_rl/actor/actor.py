"""One rank of the policy. The driver calls the public methods on all ranks together."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_rl.actor import weights
from megatron_rl.actor.checkpoint import RankState
from megatron_rl.actor.groups import divide_ranks
from megatron_rl.actor.head import Head
from megatron_rl.actor.loss import policy_loss
from megatron_rl.actor.micro_batch import MicroBatch, Notes
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.offload import Shelf
from megatron_rl.actor.optimizer import Optimizer, wrap_data_parallel
from megatron_rl.actor.router import Router, close_update, router_losses
from megatron_rl.actor.writing import Writing
from megatron_rl.algorithms.totals import combine
from megatron_rl.batching.packs import Pack
from megatron_rl.blueprint import Blueprint
from megatron_rl.checkpoints.files import Manifest
from megatron_rl.tracking.routers import RouterTally
from moe.reader import WeightReader
from moe.weights import Bucket, Part

type Finish = Callable[[MicroBatch, Tensor], tuple[Tensor, Any]]
"""A micro-batch and the head's output, to a loss and a result to keep. Runs on the last stage only."""


class Actor:
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        config = blueprint.config
        self._blueprint, self._device = blueprint, device
        self._head = Head(
            blueprint.model.architecture,
            config.rollout.temperature,
            config.trainer.head_chunk_tokens,
            blueprint.precision,
        )
        divide_ranks(blueprint)
        reader = WeightReader(blueprint.model)
        stages = build_stages(blueprint, device)
        held = weights.holdings(stages, blueprint)
        weights.load(held, reader)
        for holding in held:
            if holding.piece.part in blueprint.frozen:
                holding.parameter.requires_grad_(False)
        self._routers = [module for stage in stages for module in stage.modules() if isinstance(module, Router)]
        for router in self._routers:
            router.start_training(config.router, Part("router_bias", router.layer) in blueprint.frozen)
        self._mini_batches: list[list[Notes]] = []
        self._stages = wrap_data_parallel(stages, blueprint)
        self._optimizer = Optimizer(self._stages, blueprint)
        self._stream = weights.WeightStream(held, blueprint, device)
        self._reference, reference_held = None, []
        if config.algorithm.kl_coef:
            self._reference = [stage.requires_grad_(False).eval() for stage in build_stages(blueprint, device)]
            reference_held = weights.holdings(self._reference, blueprint)
            weights.load(reference_held, reader)
        self._state = RankState(blueprint, held, reference_held, self._optimizer, self._routers)
        self._writing: Writing | None = None
        self._weight_shelf, self._state_shelf, self._gradient_shelf = Shelf(), Shelf(), Shelf(keep_values=False)

    def offload(self, keep_weights: bool) -> None:
        """Free the device. Whatever needs a tensor next brings it back."""
        assert self._writing is None
        own = [parameter for stage in self._stages for parameter in stage.parameters()]
        reference = [parameter for stage in self._reference or [] for parameter in stage.parameters()]
        self._gradient_shelf.put(self._optimizer.gradients())
        self._state_shelf.put([*self._optimizer.state(), *reference], but=own)
        if not keep_weights:
            self._weight_shelf.put(own)

    def close(self) -> None:
        """Megatron's gradient hooks tie each wrapper into a cycle through autograd, which Python cannot collect."""
        for stage in self._stages:
            vars(stage).clear()

    def data_parallel_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    def bucket_count(self) -> int:
        return len(self._stream)

    def weight_bucket(self, number: int) -> Bucket:
        self._weight_shelf.take()
        return self._stream.bucket(number)

    def log_probs(self, packs: Sequence[Pack]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs of token indices and log-probs, for the tokens that this rank reports."""
        self._weight_shelf.take()
        scored = self._score(self._stages, [*map(Notes, packs)])
        self.router_tallies()
        return [(index.cpu().numpy(), values.cpu().numpy()) for _, index, values in scored if _reports_tokens()]

    def begin_step(self, mini_batches: Sequence[Sequence[Pack]]) -> None:
        """Take the step's packs, and make the passes that need the weights as they are now."""
        for shelf in (self._weight_shelf, self._state_shelf, self._gradient_shelf):
            shelf.take()
        self._mini_batches = [[*map(Notes, packs)] for packs in mini_batches]
        for number, mini_batch in enumerate(self._mini_batches):
            for notes, _, values in self._score(self._reference, mini_batch) if self._reference else []:
                notes.reference_logprobs = values
            for notes, _, values in self._score(self._stages, mini_batch) if number else []:
                notes.old_logprobs = values

    def backward(self, number: int, first: bool) -> tuple[float, dict[str, float]]:
        """Take a mini-batch's gradient. Returns its norm, and sums that the driver adds over ranks."""
        config, mini_batch = self._blueprint.config, self._mini_batches[number]
        if config.router.shift_weighting and config.parallel.pp > 1 and not first:
            self._share_shifts(mini_batch)
        self._optimizer.zero_grad()
        results = self._run(self._stages, mini_batch, lambda batch, out: policy_loss(out[0], out[1], batch, config))
        reported = results if _reports_tokens() else []
        sums = combine({name: value.item() for name, value in result.items()} for result in reported)
        return self._optimizer.gradient_norm(), sums | router_losses(self._routers)

    def router_tallies(self) -> list[RouterTally]:
        """Complete after a step's first `backward`, when every pack has had its first pass."""
        return [router.take_tally() for router in self._routers]

    def apply(self, rate: float | None) -> None:
        """Apply the last gradient at this rate, or drop it."""
        assert self._writing is None
        if rate is not None:
            self._optimizer.step(rate)
        close_update(self._routers, applied=rate is not None)

    def end_step(self) -> bool:
        """Whether the weights are still finite."""
        self._mini_batches = []
        weights = [weight.detach() for stage in self._stages for weight in stage.parameters() if weight.requires_grad]
        return not weights or bool(torch.stack([each.sum(dtype=torch.float32) for each in weights]).isfinite().all())

    def begin_save(self, checkpoint: Path) -> None:
        self._weight_shelf.take()
        self._state_shelf.take()
        self._writing = Writing(checkpoint, self._state.windows_to_save())

    def has_saved(self) -> bool:
        return self._writing is None or self._writing.is_done()

    def end_save(self) -> Manifest | str:
        assert self._writing
        writing, self._writing = self._writing, None
        return writing.end()

    def load(self, checkpoint: Path, updates: int) -> None:
        self._weight_shelf.take()
        self._state_shelf.take()
        self._state.load(checkpoint, updates)

    def _share_shifts(self, mini_batch: Sequence[Notes]) -> None:
        """The loss needs every stage's router shift, and only activations travel down a pipeline."""
        self._score(self._stages, mini_batch)
        for notes in mini_batch:
            own = self._micro_batch(notes).own_shift()
            dist.all_reduce(total := own.clone(), group=parallel_state.get_pipeline_model_parallel_group())
            notes.other_stages_shift = total - own

    @torch.no_grad()
    def _score(self, stages: list[nn.Module], mini_batch: Sequence[Notes]) -> list[tuple[Notes, Tensor, Tensor]]:
        """On the last stage: each pack's token indices and log-probs."""
        return self._run(stages, mini_batch, lambda b, output: (output.sum(), (b.notes, b.target("index"), output[0])))

    def _micro_batch(self, notes: Notes) -> MicroBatch:
        return MicroBatch(notes, self._blueprint.model.architecture, self._device, self._blueprint.dtype)

    def _run(self, stages: list[nn.Module], mini_batch: Sequence[Notes], finish: Finish) -> list[Any]:
        """Run Megatron's schedule over the packs: forward, and backward too where gradients are enabled."""

        def loss_function(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, Any]:
            loss, result = finish(batch, output)
            return loss, torch.zeros((), dtype=torch.int, device=self._device), result

        def forward(queue: Iterator[Notes], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = self._micro_batch(next(queue))
            head = {"output_processor": self._head, "output_processor_context": batch}
            output = stage(batch.tokens[None], None, None, packed_seq_params=batch, **head)
            return output, partial(loss_function, batch)

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(mini_batch) for _ in stages],
            model=stages,
            num_microbatches=len(mini_batch),
            seq_length=self._blueprint.packing.pack_multiple,  # Unused: stages tell each other each pack's length.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )


def _reports_tokens() -> bool:
    """All tensor ranks compute the same per-token values."""
    return bool(parallel_state.get_tensor_model_parallel_rank() == 0)
