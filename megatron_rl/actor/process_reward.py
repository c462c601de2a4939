"""One rank of PRIME's implicit process reward model: a copy of the starting model that learns from outcomes."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.actor.auxiliary import AuxiliaryModel
from megatron_rl.actor.checkpoint import RankState
from megatron_rl.actor.head import Head
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.shared_base import SharedBase
from megatron_rl.algorithms.objectives import only_gradient
from megatron_rl.runtime.head_chunks import head_chunk_tokens
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader


class RankProcessReward(AuxiliaryModel):
    """Its `values` are log-probs, at the temperature of the reference model's."""

    def __init__(self, run_spec: RunSpec, device: torch.device, reader: PartReader, shared: SharedBase | None) -> None:
        config = run_spec.config
        optimizer = config.algorithm.process_reward.model_dump(include={"weight_decay", "clip_grad"})
        own = replace(run_spec, config=config.with_values("optimizer", **optimizer), role="process_reward")
        architecture = run_spec.model.architecture
        head = Head(architecture, config.rollout.temperature, head_chunk_tokens(run_spec), run_spec.precision)
        super().__init__(own, device, head, reader, shared)
        self._state = _UninheritedState(own, self._slices, [], self._optimizer, [])

    def _loss(self, batch: MicroBatch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The cross-entropy of sigmoid(beta * a response's summed log-ratio) against its outcome."""
        log_ratios = output[0] - batch.target("reference_logprob")
        # The driver gives the mean of an episode that branches, whose sequences may lie in several packs.
        given = batch.target("mean_log_ratio")
        means = torch.where(given.isnan(), batch.response_mean(log_ratios), given)
        # Each token takes the value of its response's score, and keeps its own gradient.
        beta = self._run_spec.config.algorithm.process_reward.beta
        scores = beta * batch.target("length") * (means + only_gradient(log_ratios))
        labels = batch.target("label")
        weights = batch.target("weight")
        loss = (weights * F.binary_cross_entropy_with_logits(scores, labels, reduction="none")).sum()
        agrees = (scores > 0) == (labels > 0.5)
        return loss, {"loss": loss.detach(), "accuracy": (weights * agrees).sum()}


class _UninheritedState(RankState):
    """A stage does not take the stage before's reward model, which was trained against another reference model."""

    def load(self, checkpoint: Path, updates: int | None, reference: bool = True) -> None:
        if updates is not None:
            super().load(checkpoint, updates, reference)
