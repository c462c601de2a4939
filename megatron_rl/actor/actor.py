"""One rank of the policy. The driver calls the public methods on all ranks together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_rl.actor import weights
from megatron_rl.actor.async_save import AsyncSave
from megatron_rl.actor.checkpoint import RankState
from megatron_rl.actor.critic import RankCritic
from megatron_rl.actor.groups import divide_ranks
from megatron_rl.actor.head import Head
from megatron_rl.actor.loss import policy_loss
from megatron_rl.actor.micro_batch import PackState
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.network import Network, TokenValues, pack_states, reports_tokens
from megatron_rl.actor.router import Router, close_update, router_losses
from megatron_rl.algorithms.preference import Tangent
from megatron_rl.batching.rank_batches import RankBatch
from megatron_rl.checkpoints.files import Manifest
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.routers import RouterTally
from moe.reader import WeightReader
from moe.weights import Bucket, Part


class Actor(Network):
    def __init__(self, run_spec: RunSpec, device: torch.device) -> None:
        config = run_spec.config
        model = run_spec.model
        temperature = 1.0 if config.is_supervised else config.rollout.temperature
        head = Head(model.architecture, temperature, config.trainer.head_chunk_tokens, run_spec.precision)
        divide_ranks(run_spec)
        reader = WeightReader(model)
        super().__init__(run_spec, device, head, reader)
        self._routers = [module for stage in self._stages for module in stage.modules() if isinstance(module, Router)]
        for router in self._routers:
            router.start_training(config.router, Part("router_bias", router.layer) in run_spec.frozen)
        self._mini_batches: list[list[PackState]] = []
        self._stream = weights.WeightStream(self._held, run_spec, device)
        stages = build_stages(run_spec, device) if config.algorithm.needs_reference else []
        self._reference = [stage.requires_grad_(False).eval() for stage in stages]
        self._reference_held = weights.parameter_slices(self._reference, run_spec)
        weights.load(self._reference_held, reader)
        self.critic = RankCritic(run_spec, device, reader) if config.method.advantage == "gae" else None
        self._state = RankState(run_spec, self._held, self._reference_held, self._optimizer, self._routers)
        self._save: AsyncSave | None = None

    def offload(self, keep_weights: bool) -> None:
        """Free the device. Whatever needs a tensor next brings it back."""
        assert self._save is None
        self._shelve(keep_weights, [parameter for stage in self._reference for parameter in stage.parameters()])
        if self.critic:
            self.critic.offload()

    def close(self) -> None:
        super().close()
        if self.critic:
            self.critic.close()

    def data_parallel_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    def bucket_count(self) -> int:
        return len(self._stream)

    def weight_bucket(self, number: int) -> Bucket:
        self._weight_shelf.take()
        return self._stream.bucket(number)

    def log_probs(self, share: RankBatch) -> TokenValues:
        self._weight_shelf.take()
        scores = self._scores(self._stages, share)
        self.router_tallies()
        return scores

    def reference_log_probs(self, share: RankBatch) -> TokenValues:
        self._state_shelf.take()
        return self._scores(self._reference, share)

    def reset_reference(self, and_optimizer: bool) -> None:
        """Make it the policy as it is now."""
        assert self._save is None
        for own, reference in zip(self._held, self._reference_held, strict=True):
            reference.values.copy_(own.values)
        if and_optimizer:
            self._optimizer.forget()

    def begin_step(self, mini_batches: Sequence[RankBatch]) -> None:
        """Take the step's packs, and make the passes that need the weights as they are now."""
        self._unshelve(gradients=True)
        self._mini_batches = [*map(pack_states, mini_batches)]
        in_loss = self._reference and self._run_spec.config.method.kl_in == "loss"
        for number, mini_batch in enumerate(self._mini_batches):
            for state, _, values in self._score(self._reference, mini_batch) if in_loss else []:
                state.reference_logprobs = values
            for state, _, values in self._score(self._stages, mini_batch) if number else []:
                state.old_logprobs = values

    def response_sums(self, number: int, examples: int) -> np.ndarray:
        """This rank's share of each example's log-prob: by the policy as it is, and by the reference."""
        sums = np.zeros((2, examples))
        for state, owners, values in self._score(self._stages, self._mini_batches[number], "example"):
            for row, logprobs in zip(sums, (values, state.reference_logprobs), strict=True):
                assert logprobs is not None
                row += np.bincount(owners.cpu().numpy(), logprobs.cpu().numpy(), examples)
        return sums * reports_tokens()

    def backward(self, number: int, first: bool, tangent: Tangent | None) -> tuple[float, dict[str, float]]:
        """Take a mini-batch's gradient. Returns its norm, and sums that the driver adds over ranks."""
        config = self._run_spec.config
        mini_batch = self._mini_batches[number]
        if config.router.shift_weighting and config.parallel.pp > 1 and not first:
            self._share_shifts(mini_batch)
        norm, sums = self._gradient(mini_batch, lambda batch, out: policy_loss(out[0], out[1], batch, config, tangent))
        return norm, sums | router_losses(self._routers)

    def router_tallies(self) -> list[RouterTally]:
        """Complete after a step's first `backward`, when every pack has had its first pass."""
        return [router.take_tally() for router in self._routers]

    def apply(self, rate: float | None) -> None:
        """Apply the last gradient at this rate, or drop it."""
        assert self._save is None
        if rate is not None:
            self._optimizer.step(rate)
        close_update(self._routers, applied=rate is not None)

    def end_step(self) -> bool:
        """Whether the weights are still finite."""
        self._mini_batches = []
        return self.is_finite() and (self.critic is None or self.critic.is_finite())

    def begin_save(self, checkpoint: Path) -> None:
        self._unshelve(gradients=False)
        critics = self.critic.state().windows_to_save() if self.critic else []
        self._save = AsyncSave(checkpoint, [*self._state.windows_to_save(), *critics])

    def has_saved(self) -> bool:
        return self._save is None or self._save.is_done()

    def end_save(self) -> Manifest | str:
        assert self._save
        writing = self._save
        self._save = None
        return writing.end()

    def load(self, checkpoint: Path, updates: int, critic_updates: int = 0) -> None:
        """The counts are of the updates that each optimizer remembers."""
        self._unshelve(gradients=False)
        self._state.load(checkpoint, updates)
        if self.critic:
            self.critic.state().load(checkpoint, critic_updates)

    def inherit(self, checkpoint: Path, updates: int | None, reference: bool) -> None:
        """Start from another run's master weights. With a count of updates, its optimizer carries over too."""
        self._unshelve(gradients=False)
        self._state.load(checkpoint, updates, reference)
        if self.critic:
            self.critic.state().load(checkpoint, None)

    def _share_shifts(self, mini_batch: Sequence[PackState]) -> None:
        """The loss needs every stage's router shift, and only activations travel down a pipeline."""
        self._score(self._stages, mini_batch)
        for state in mini_batch:
            own = self._micro_batch(state).own_shift()
            dist.all_reduce(total := own.clone(), group=parallel_state.get_pipeline_model_parallel_group())
            state.other_stages_shift = total - own
