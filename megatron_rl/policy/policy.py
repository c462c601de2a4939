"""The model being trained, as the driver sees it: one object, however many ranks hold it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from megatron_rl.algorithms.advantages import Advantage, estimate_advantages
from megatron_rl.algorithms.dpo import pair_examples
from megatron_rl.algorithms.objectives import divergence, k3_divergence
from megatron_rl.algorithms.preference import LossGradient, RunningMean, mpo_loss
from megatron_rl.algorithms.schedules import lr_factor, peak_lr
from megatron_rl.algorithms.totals import Metrics
from megatron_rl.algorithms.weighting import into_mini_batches
from megatron_rl.algorithms.zero_advantage import with_fewest_passes
from megatron_rl.batching.examples import Example, Passes
from megatron_rl.batching.rank_batches import MiniBatches, RankBatch, trained_sequences
from megatron_rl.checkpoints.state import State
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.checkpoints.untrained import open_untrained
from megatron_rl.policy.critic import Critic, value_metrics
from megatron_rl.policy.metrics import sampling_mask_metrics, update_metrics
from megatron_rl.policy.process_reward import ProcessReward
from megatron_rl.policy.teachers import Teachers
from megatron_rl.runtime.flops import Costs
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.routers import RouterStats, router_stats, summarise
from megatron_rl.utils.progress import report_progress
from megatron_rl.workers.actor_group import ActorGroup, ActorWeights, Gradient
from megatron_rl.workers.group import WorkerGroup
from moe.errors import EngineError
from moe.untrained import UntrainedTensors
from moe.writer import export_model
from rollout.engine import PollInterrupts
from rollout.types import Floats, Sample
from rollout.weight_source import RankWeights

type GuardAction = Literal["apply", "skip", "rollback"]
type UpdateCheck = Callable[[Metrics], GuardAction]
"""Sees an update's metrics before the optimizer steps, and decides whether it does."""


class TrainingBatch(NamedTuple):
    """A step's samples with their advantages and loss weights, split into one mini-batch for each update."""

    mini_batches: MiniBatches
    metrics: Metrics
    """From the forward passes that the advantages needed: the reference model's, the critic's and PRIME's."""
    advantages: Sequence[Advantage]
    """Of all the step's samples, also those that the token budget leaves out."""


class UpdateResult(NamedTuple):
    """What a step's optimizer updates did."""

    metrics: Metrics
    routers: RouterStats
    action: GuardAction
    """The decision on the last update that was tried."""
    weights_are_finite: bool
    flops: float
    """Of the policy's updates alone. Recomputation, passes for metrics and all other models count as overhead."""


class Policy:
    def __init__(self, run_spec: RunSpec, workers: WorkerGroup) -> None:
        config = run_spec.config
        self._run_spec = run_spec
        self._config = config
        self._workers = workers
        self._costs = Costs.of(run_spec.model.architecture, run_spec.frozen, run_spec.adapter)
        self.actors = ActorGroup(run_spec, workers)
        self._critic = None
        if config.method.advantage == "gae":
            self._critic = Critic(config.critic, config.optimizer, config.algorithm, config.trainer.steps, self.actors)
        self._process_reward = None
        if config.algorithm.has_process_reward:
            self._process_reward = ProcessReward(config.algorithm, config.optimizer, config.trainer.steps, self.actors)
        self._teachers = Teachers(config.teacher, config.algorithm) if config.teacher else None
        self._updates = 0
        """The number of updates that were applied, which the learning rate's schedule follows."""
        self._forgotten_updates = 0
        """The number of updates before the optimizer's state was last cleared."""
        self._reference_age = 0
        self._implicit_rewards = RunningMean()

    def compute_advantages(
        self,
        samples: Sequence[Sample],
        before_update: Callable[[], None] = lambda: None,
        poll_interrupts: PollInterrupts = lambda: None,
    ) -> TrainingBatch:
        """Run any forward passes that the advantages need, and fix each token's advantage and loss weight.

        PRIME's process reward model learns here too. `before_update` is called before its weights change.
        """
        algorithm = self._config.algorithm
        if self._teachers:  # A server may fail, so it is asked while nothing has changed and the run can be saved.
            samples = self._teachers.with_served_scores(samples, poll_interrupts)
        no_advantages = [0.0] * len(samples)
        match algorithm.name:
            case "dpo":
                return TrainingBatch([pair_examples(samples)], {}, no_advantages)
            case "distill":
                mini_batches = into_mini_batches(samples, no_advantages, algorithm, self._config.rollout.max_new_tokens)
                return TrainingBatch(mini_batches, {}, no_advantages)
        return self._advantages_from_rewards(samples, before_update)

    def train(self, mini_batches: MiniBatches, check: UpdateCheck = lambda _: "apply") -> UpdateResult:
        """Make one update for each mini-batch, in each epoch. A gradient that is not finite is never applied."""
        self._require_routes(mini_batches)
        if self._teachers:
            mini_batches = [self._teachers.assign(examples) for examples in mini_batches]
        computed = [[each for each in examples if each.passes is not Passes.NONE] for examples in mini_batches]
        rank_batches = [self.actors.split(examples) for examples in computed]
        self.actors.begin_step(rank_batches)
        critic_warms_up = bool(self._critic and self._critic.is_warming_up)
        gradients: list[Gradient] = []
        order = list(range(len(mini_batches))) * self._config.algorithm.epochs
        for number in order:
            report_progress(len(gradients), len(order), "updates")
            is_first = not gradients
            gradient = self.actors.forward_backward(
                number, is_first, self._mpo_loss_gradient(number, mini_batches[number])
            )
            gradients.append(gradient)
            if is_first:
                routers = router_stats(self.actors.router_sums())
            action = check(update_metrics([gradient]) | summarise(routers))
            rate = 0.0 if critic_warms_up else self._rate()
            if action == "apply" and math.isfinite(gradient.norm) and not critic_warms_up:
                self.actors.optimizer_step(rate)
                self._updates += 1
            else:
                self.actors.optimizer_step(None)
            if action == "rollback" or critic_warms_up:  # During the critic's warm-up, one pass gives the metrics.
                break
        tried = order[: len(gradients)]
        examples = chain.from_iterable(mini_batches[number] for number in tried)
        metrics = update_metrics(gradients, skipped=[each for each in examples if each.passes is Passes.NONE])
        metrics |= summarise(routers) | sampling_mask_metrics(mini_batches) | {"train/lr": rate}
        if self._critic and action == "apply":
            metrics |= self._critic.train(rank_batches)
        self.actors.log_new_kernels()
        flops = sum(self._update_flops(computed[number], rank_batches[number]) for number in tried)
        return UpdateResult(metrics, routers, action, self.actors.end_step(), flops)

    def reset_reference_if_due(self, batch: TrainingBatch, update: UpdateResult) -> bool:
        """ProRL: after a step, the reference becomes the policy on a schedule, or if the two have drifted apart."""
        algorithm = self._config.algorithm
        every = algorithm.reference_reset_steps
        kl_limit = algorithm.reference_reset_kl
        if not (every or kl_limit):
            return False
        self._reference_age += 1
        is_old = every and self._reference_age >= every
        has_drifted = kl_limit and (batch.metrics | update.metrics)["train/kl"] > kl_limit
        if not (is_old or has_drifted):
            return False
        self.actors.reset_reference(algorithm.reference_reset_optimizer)
        self._reference_age = 0
        self._implicit_rewards = RunningMean()
        if algorithm.reference_reset_optimizer:
            self._forgotten_updates = self._updates
        return True

    def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        """Each sampled token's log-prob, at the rollout temperature and under any sampling mask that it has."""
        return self.actors.log_probs(samples)

    def weights(self) -> RankWeights:
        return ActorWeights(self._workers)

    def sync_metrics(self) -> Metrics:
        """What the ranks measured in the last weight sync."""
        error = self.actors.merge_error()
        return {} if error is None else {"mismatch/merge_error": error}

    def offload(self, keep_weights: bool) -> None:
        self.actors.offload(keep_weights)

    def close(self) -> None:
        """End the processes that read served teachers' replies."""
        if self._teachers:
            self._teachers.close()

    @cached_property
    def untrained(self) -> UntrainedTensors:
        """Only the driver reads these tensors. They go into checkpoints and the export, and never to an engine."""
        return open_untrained(self._run_spec.model)

    def export(self, target: Path) -> None:
        """Write the model as a Hugging Face folder."""
        export_model(target, self.untrained.added_to(self.weights()), self._run_spec.model, self._run_spec.dtype)

    def state(self) -> State:
        state = {
            "updates": self._updates,
            "forgotten_updates": self._forgotten_updates,
            "reference_age": self._reference_age,
            "implicit_rewards": list(self._implicit_rewards),
        }
        if self._critic:
            state |= {"critic_updates": self._critic.updates, "critic_steps": self._critic.steps}
        if self._process_reward:
            state["process_reward_updates"] = self._process_reward.updates
        return state

    def restore(self, state: State) -> None:
        self._updates = state["updates"]
        self._forgotten_updates = state.get("forgotten_updates", 0)
        self._reference_age = state.get("reference_age", 0)
        self._implicit_rewards = RunningMean(*state.get("implicit_rewards", ()))
        if self._critic:
            self._critic.updates = state.get("critic_updates", 0)
            self._critic.steps = state.get("critic_steps", 0)
        if self._process_reward:
            self._process_reward.updates = state.get("process_reward_updates", 0)

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        """Load the weights and the optimizers' state on all ranks."""
        state = checkpoint.parts["policy"]
        auxiliary_updates = state.get("process_reward_updates" if self._process_reward else "critic_updates", 0)
        self.actors.load(checkpoint.path, _adam_steps(state), auxiliary_updates)

    def inherit(self, checkpoint: Checkpoint, optimizer: bool, reference: bool) -> None:
        """Start from where another run ended. The learning rate's schedule starts anew."""
        earlier = checkpoint.parts["policy"]
        updates = _adam_steps(earlier) if optimizer else None
        self.actors.load(checkpoint.path, updates, critic_updates=None, reference=reference)
        self._forgotten_updates = -(updates or 0)
        self._reference_age = earlier.get("reference_age", 0) if reference else 0

    def _advantages_from_rewards(self, samples: Sequence[Sample], before_update: Callable[[], None]) -> TrainingBatch:
        algorithm = self._config.algorithm
        metrics: Metrics = {}
        penalties = None
        if algorithm.kl_coef and self._config.method.kl_in == "reward":
            penalties, metrics["train/kl"] = self._kl_penalties(samples)
        values = self.actors.critic_values(samples) if self._critic else None
        process_rewards = None
        if self._process_reward:
            before_update()
            process_rewards, process_metrics = self._process_reward.train_and_score(samples)
            metrics |= process_metrics
        advantages, returns = estimate_advantages(samples, algorithm, penalties, values, process_rewards)
        longest = self._config.rollout.max_new_tokens
        mini_batches = into_mini_batches(samples, advantages, algorithm, longest, values, returns)
        mini_batches = [with_fewest_passes(examples, self._config) for examples in mini_batches]
        if values:
            metrics |= value_metrics(mini_batches)
        return TrainingBatch(mini_batches, metrics, advantages)

    def _kl_penalties(self, samples: Sequence[Sample]) -> tuple[list[Floats], float]:
        """What each token's reward loses for its divergence from the reference, and the mean divergence."""
        own = map(torch.from_numpy, self.log_probs(samples))
        reference = map(torch.from_numpy, self.actors.reference_log_probs(samples))
        pairs = list(zip(own, reference, strict=True))
        estimator = self._config.method.kl_estimator
        penalties = [self._config.algorithm.kl_coef * divergence(estimator, *pair).numpy() for pair in pairs]
        return penalties, torch.cat([k3_divergence(*pair) for pair in pairs]).mean().item()

    def _require_routes(self, mini_batches: MiniBatches) -> None:
        examples = chain.from_iterable(mini_batches)
        if self._config.router.replay == "rollout" and any(each.sample.routes is None for each in examples):
            raise EngineError(
                "router.replay=rollout needs routes, and the engine gave none that are valid. Some of SGLang's MoE "
                "kernels record none: run it with moe_runner_backend=triton"
            )

    def _update_flops(self, examples: Sequence[Example], batches: Sequence[RankBatch]) -> float:
        """Counted from the packs, since only they tell which prompts were shared."""
        sequences = trained_sequences(examples, batches)
        targets = sum(each.length for each in examples if each.passes is Passes.BOTH)
        return self._costs.training(sequences, share_prompts=True, targets=targets) if sequences else 0.0

    def _rate(self) -> float:
        config = self._config
        # The policy waits while the critic warms up.
        planned_updates = (config.trainer.steps - config.critic.warmup_steps) * config.algorithm.updates_per_rollout
        peak = peak_lr(config.optimizer, config.rollout.prompts * config.trained_group_size)
        return peak * lr_factor(config.optimizer, self._updates, planned_updates)

    def _mpo_loss_gradient(self, number: int, examples: Sequence[Example]) -> LossGradient | None:
        """MPO's loss pairs responses that may lie on different ranks, so the driver differentiates it."""
        if self._config.method.objective != "mpo":
            return None
        sums = self.actors.response_sums(number, len(examples))
        loss_gradient, implicit_rewards = mpo_loss(examples, sums, self._config.algorithm.beta, self._implicit_rewards)
        if math.isfinite(implicit_rewards.total):
            self._implicit_rewards = implicit_rewards
        return loss_gradient


def _adam_steps(state: State) -> int:
    """The number of updates in Adam's moments, for its bias correction."""
    return int(state["updates"] - state.get("forgotten_updates", 0))
