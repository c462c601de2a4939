"""PPO's critic, as the driver sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import numpy as np

from megatron_rl.algorithms.schedules import lr_factor
from megatron_rl.algorithms.totals import Metrics, combine
from megatron_rl.batching.rank_batches import MiniBatches, RankBatch
from megatron_rl.config.algorithm import AlgorithmConfig, CriticConfig
from megatron_rl.config.trainer import OptimizerConfig
from megatron_rl.workers.actor_group import ActorGroup


@dataclass
class Critic:
    config: CriticConfig
    optimizer: OptimizerConfig
    algorithm: AlgorithmConfig
    planned_steps: int
    actors: ActorGroup
    updates: int = 0
    steps: int = 0

    @property
    def is_warming_up(self) -> bool:
        return self.steps < self.config.warmup_steps

    def train(self, mini_batches: Sequence[Sequence[RankBatch]]) -> Metrics:
        """Make one update for each mini-batch, in each epoch, and return the critic's metrics."""
        planned_updates = self.planned_steps * self.algorithm.updates_per_rollout
        gradients = []
        for mini_batch in list(mini_batches) * self.algorithm.epochs:
            rate = self.config.lr * lr_factor(self.optimizer, self.updates, planned_updates)
            gradient = self.actors.update_critic(mini_batch, rate)
            gradients.append(gradient)
            if math.isfinite(gradient.norm):
                self.updates += 1
        self.steps += 1
        sums = combine(gradient.sums for gradient in gradients)
        return {
            "critic/loss": sums["loss"] / len(gradients),
            "critic/grad_norm": fmean(gradient.norm for gradient in gradients),
            "critic/clip_share": sums["clipped"] / sums["tokens"],
        }


def value_metrics(mini_batches: MiniBatches) -> Metrics:
    """How well the critic predicted the returns, before the step's updates."""
    examples = list(chain.from_iterable(mini_batches))
    values = np.concatenate([each.fields["value"][: each.length] for each in examples])
    returns = np.concatenate([each.fields["return"][: each.length] for each in examples])
    metrics = {"critic/value": float(values.mean())}
    if returns.var() > 1e-12:
        metrics["critic/explained_variance"] = float(1 - (returns - values).var() / returns.var())
    return metrics
