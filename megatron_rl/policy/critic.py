"""PPO's critic, as the driver sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import numpy as np

from megatron_rl.algorithms.schedules import rate_share
from megatron_rl.algorithms.totals import combine
from megatron_rl.batching.rank_batches import Example, RankBatch
from megatron_rl.config import Config
from megatron_rl.workers.group import WorkerGroup


@dataclass
class Critic:
    config: Config
    workers: WorkerGroup
    updates: int = 0
    steps: int = 0

    @property
    def is_warming_up(self) -> bool:
        return self.steps < self.config.critic.warmup_steps

    def train(self, mini_batches: Sequence[Sequence[RankBatch]]) -> dict[str, float]:
        """Each mini-batch has each rank's share."""
        norms = []
        sums = []
        for shares in [*mini_batches] * self.config.algorithm.epochs:
            rate = self.config.critic.lr * rate_share(self.config, self.updates)
            results = self.workers.call("actor.critic.update", [(each, rate) for each in shares])
            norms.append(results[0][0])
            sums += [rank_sums for _, rank_sums in results]
            self.updates += math.isfinite(norms[-1])
        self.steps = self.steps + 1
        total = combine(sums)
        return {
            "critic/loss": total["loss"] / len(norms),
            "critic/grad_norm": fmean(norms),
            "critic/clip_share": total["clipped"] / total["tokens"],
        }


def value_metrics(mini_batches: Sequence[Sequence[Example]]) -> dict[str, float]:
    """Of the values before the step's updates."""
    examples = list(chain.from_iterable(mini_batches))
    values = np.concatenate([np.asarray(each.values)[: each.length] for each in examples])
    returns = np.concatenate([np.asarray(each.returns)[: each.length] for each in examples])
    explained = (
        {"critic/explained_variance": float(1 - (returns - values).var() / returns.var())}
        if returns.var() > 1e-12
        else {}
    )
    return {"critic/value": float(values.mean()), **explained}
