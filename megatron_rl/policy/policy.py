"""The model being trained, as the driver sees it: one object, however many ranks hold it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from megatron_rl.algorithms.objectives import divergence, k3_divergence
from megatron_rl.algorithms.preference import RunningMean, Tangent, mpo_tangent
from megatron_rl.algorithms.schedules import full_rate, rate_share
from megatron_rl.algorithms.totals import combine
from megatron_rl.algorithms.weighting import compute_advantages
from megatron_rl.batching.rank_batches import Example, RankBatch, split_over_ranks
from megatron_rl.checkpoints.state import State
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.policy.critic import Critic, value_metrics
from megatron_rl.policy.metrics import update_metrics
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.routers import LayerFigures, layer_figures, summarise
from megatron_rl.workers.group import WorkerGroup
from moe.errors import EngineError
from moe.weights import Bucket
from moe.writer import write_model
from rollout.types import Floats, RankWeights, Sample, WeightSender

type GuardAction = Literal["apply", "skip", "rollback"]
type UpdateCheck = Callable[[Mapping[str, float]], GuardAction]
"""Sees an update's metrics before it is applied."""


class UpdateResult(NamedTuple):
    metrics: dict[str, float]
    routers: LayerFigures
    verdict: GuardAction
    """On the last update that was tried."""
    finite: bool
    """Whether the weights still are."""


def remembered_updates(state: State) -> tuple[int, int]:
    """For Adam's bias correction: the actor's, and the critic's."""
    return state["updates"] - state.get("forgotten_updates", 0), state.get("critic_updates", 0)


class Policy:
    def __init__(self, run_spec: RunSpec, workers: WorkerGroup) -> None:
        self._run_spec = run_spec
        self._workers = workers
        workers.on_ranks("start_actor", run_spec)
        self._data_ranks: list[int] = workers.on_ranks("actor.data_parallel_rank")
        self._config = run_spec.config
        self._critic = Critic(self._config, workers) if self._config.method.advantage == "gae" else None
        self.restore({"updates": 0})

    def state(self) -> State:
        critic = {"critic_updates": self._critic.updates, "critic_steps": self._critic.steps} if self._critic else {}
        resets = {"forgotten_updates": self._forgotten_updates, "reference_age": self._reference_age}
        return {"updates": self._updates, "implicit_rewards": list(self._implicit_rewards), **resets, **critic}

    def restore(self, state: State) -> None:
        self._updates: int = state["updates"]
        """Those that were applied."""
        self._forgotten_updates: int = state.get("forgotten_updates", 0)
        self._reference_age: int = state.get("reference_age", 0)
        self._implicit_rewards = RunningMean(*state.get("implicit_rewards", ()))
        if self._critic:
            self._critic.updates = state.get("critic_updates", 0)
            self._critic.steps = state.get("critic_steps", 0)

    def inherit(self, checkpoint: Checkpoint, optimizer: bool, reference: bool) -> None:
        """Start from where another run ended. The learning rate's schedule starts anew."""
        earlier = checkpoint.parts["policy"]
        updates = remembered_updates(earlier)[0] if optimizer else None
        self._workers.on_ranks("actor.inherit", checkpoint.path, updates, reference)
        self._forgotten_updates = -(updates or 0)
        self._reference_age = earlier.get("reference_age", 0) if reference else 0

    def compute_advantages(self, samples: Sequence[Sample]) -> tuple[list[list[Example]], dict[str, float]]:
        """A step's mini-batches, after any passes that its advantages need, and the metrics of those."""
        algorithm = self._config.algorithm
        method = self._config.method
        penalties = None
        metrics = {}
        if algorithm.kl_coef and method.kl_in == "reward":
            pairs = zip(self.log_probs(samples), self._scores("actor.reference_log_probs", samples), strict=True)
            tensors = [(torch.from_numpy(own), torch.from_numpy(reference)) for own, reference in pairs]
            penalties = [algorithm.kl_coef * divergence(method.kl_estimator, *pair).numpy() for pair in tensors]
            metrics["train/kl"] = torch.cat([k3_divergence(*pair) for pair in tensors]).mean().item()
        values = self._scores("actor.critic.values", samples) if self._critic else None
        mini_batches = compute_advantages(samples, algorithm, self._config.rollout.max_new_tokens, penalties, values)
        return mini_batches, metrics | (value_metrics(mini_batches) if values else {})

    def train(self, mini_batches: Sequence[Sequence[Example]], judge: UpdateCheck = lambda _: "apply") -> UpdateResult:
        """One update for each mini-batch, in each epoch. A gradient that is not finite is never applied."""
        replays = self._run_spec.config.router.replay == "rollout"
        if replays and any(example.sample.routes is None for example in chain.from_iterable(mini_batches)):
            raise EngineError(
                "router.replay=rollout needs routes, and the engine gave none that are valid. Some of SGLang's MoE "
                "kernels record none: run it with moe_runner_backend=triton"
            )
        shares = [*map(self._shares, mini_batches)]
        is_held = bool(self._critic and self._critic.is_warming_up)
        self._workers.call("actor.begin_step", [(own,) for own in zip(*shares, strict=True)])
        norms = []
        sums = []
        for update, number in enumerate([*range(len(mini_batches))] * self._config.algorithm.epochs):
            tangent = self._tangent(number, mini_batches[number])
            results = self._workers.on_ranks("actor.backward", number, update == 0, tangent)
            norms.append(results[0][0])
            sums.append(combine(rank_sums for _, rank_sums in results))
            if update == 0:
                routers = layer_figures(chain.from_iterable(self._workers.on_ranks("actor.router_tallies")))
            verdict = judge(update_metrics(norms[-1:], sums[-1]) | summarise(routers))
            rate = 0.0 if is_held else self._rate()
            applied = verdict == "apply" and math.isfinite(norms[-1]) and not is_held
            self._workers.on_ranks("actor.apply", rate if applied else None)
            self._updates += applied
            if verdict == "rollback" or is_held:  # One pass gives a held policy its metrics.
                break
        metrics = update_metrics(norms, combine(sums)) | summarise(routers) | {"train/lr": rate}
        metrics |= self._critic.train(shares) if self._critic and verdict == "apply" else {}
        return UpdateResult(metrics, routers, verdict, all(self._workers.on_ranks("actor.end_step")))

    def renew_reference(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """ProRL: after a step, the reference becomes the policy if it is due, or if the two have drifted apart."""
        algorithm = self._config.algorithm
        every = algorithm.reference_reset_steps
        limit = algorithm.reference_reset_kl
        if not (every or limit):
            return {}
        self._reference_age += 1
        if is_due := bool((every and self._reference_age >= every) or (limit and metrics["train/kl"] > limit)):
            self._workers.on_ranks("actor.reset_reference", algorithm.reference_reset_optimizer)
            self._reference_age = 0
            self._implicit_rewards = RunningMean()
            self._forgotten_updates = self._updates if algorithm.reference_reset_optimizer else self._forgotten_updates
        return {"train/reference_reset": int(is_due)}

    def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        """Each sampled token's log-prob, at the rollout temperature."""
        return self._scores("actor.log_probs", samples)

    def weights(self) -> RankWeights:
        return _Weights(self._workers)

    def offload(self, keep_weights: bool) -> None:
        self._workers.on_ranks("actor.offload", keep_weights)

    def export(self, target: Path) -> None:
        model = self._run_spec.model
        write_model(target, self.weights(), model.config, self._run_spec.dtype, companions=model.path)

    def _rate(self) -> float:
        return full_rate(self._config) * rate_share(self._config, self._updates, self._config.critic.warmup_steps)

    def _scores(self, method: str, samples: Sequence[Sample]) -> list[Floats]:
        lengths = [sample.size for sample in samples]
        flat = np.full(sum(lengths), np.nan, np.float32)
        shares = self._shares([*map(Example, samples, lengths)])
        for rank in self._workers.call(method, [(each,) for each in shares]):
            for indices, values in rank:
                flat[indices] = values
        return np.split(flat, np.cumsum(lengths)[:-1])

    def _tangent(self, number: int, examples: Sequence[Example]) -> Tangent | None:
        if self._config.method.objective != "mpo":
            return None
        sums = np.sum(self._workers.on_ranks("actor.response_sums", number, len(examples)), axis=0)
        tangent, seen = mpo_tangent(examples, sums, self._config.algorithm.beta, self._implicit_rewards)
        self._implicit_rewards = seen if math.isfinite(seen.total) else self._implicit_rewards
        return tangent

    def _shares(self, examples: Sequence[Example]) -> list[RankBatch]:
        """For each rank."""
        shares = split_over_ranks(examples, self._run_spec.packing)
        return [shares[rank] for rank in self._data_ranks]


class _Weights:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def __len__(self) -> int:
        return int(self._workers.on_ranks("actor.bucket_count")[0])

    def __iter__(self) -> Iterator[Bucket]:
        for number in range(len(self)):
            yield self._workers.on_ranks("actor.weight_bucket", number)[0]

    def open_senders(self, sender: WeightSender) -> list[Any]:
        return self._workers.on_ranks("open_sender", sender)

    def on_senders(self, method: str, *arguments: Any) -> list[Any]:
        return self._workers.on_ranks(f"sender.{method}", *arguments)
