"""Checks in which the reward must rise: with route replay, in each rollout mode, with SGLang and under Ray."""

from statistics import fmean, median
from typing import Any

from .context import Context, expect
from .task import Task

type Metrics = list[dict[str, Any]]

STEPS = 20
LEAST_RISE = 0.3
# A model that ignores its prompt stays under 0.5, so this also shows that attention and its gradient work.
LEAST_FINAL_REWARD = 0.65
LEAST_ROUTE_AGREEMENT = 0.8
MAX_STALENESS = 2


def route_replay(context: Context) -> None:
    task = Task(context)
    metrics = learn(context, task, {"trainer.steps": 40})
    final = context.figures["last_reward"]
    expect(final >= LEAST_FINAL_REWARD, f"the reward ended at {final:.2f}, under {LEAST_FINAL_REWARD}")
    expect_engine_to_match(context, task, metrics)


def partial_mode(context: Context) -> None:
    # Responses are paused only if they differ in length, so an eighth of the tokens, none a letter, end a response.
    changes = {"rollout.mode": "partial", "rollout.pool_size": 96, "rollout.stop_token_ids": list(range(224, 257))}
    _learn_from_stale_tokens(context, changes)


def async_mode(context: Context) -> None:
    _learn_from_stale_tokens(context, {"rollout.mode": "async"})


def sglang(context: Context) -> None:
    task = Task(context)
    colocated = {
        "rollout.engine": "sglang",
        "rollout.placement": "colocated",
        "rollout.offload": True,
        "rollout.sync": "ipc",
        "rollout.max_batch": 64,
        "rollout.max_restarts": 0,
        # Other checks share the GPU, and SGLang would otherwise fill most of it with its cache.
        "rollout.server_args.max_total_tokens": 8192,
    }
    expect_engine_to_match(context, task, learn(context, task, colocated))


def ray(context: Context) -> None:
    task = Task(context)
    metrics = learn(context, task, {"launcher.name": "ray", "launcher.max_restarts": 0})
    expect_engine_to_match(context, task, metrics)


def expect_engine_to_match(context: Context, task: Task, metrics: Metrics) -> None:
    """An engine that missed a sync, or a trainer that replayed other routes, gives other log-probs."""
    kl = max(row["mismatch/kl"] for row in metrics)
    # Not the worst step's: once responses repeat a token, one near tie in a router changes most of a step's routes.
    agreement = fmean(row["router/agreement"] for row in metrics)
    context.record(mismatch_kl=kl, route_agreement=agreement)
    limit = 2e-3 if task.in_bf16 else 1e-5
    expect(kl <= limit, f"the KL between engine and trainer reached {kl:.2g}, over {limit:g}")
    expect(agreement >= LEAST_ROUTE_AGREEMENT, f"the trainer chose the engine's experts for only {agreement:.0%}")


def learn(context: Context, task: Task, changes: dict[str, Any]) -> Metrics:
    """Train, and fail unless the reward rises."""
    metrics = task.train("run", {"trainer.steps": STEPS} | changes).metrics
    rewards = [row["reward/mean"] for row in metrics]
    first = fmean(rewards[:3])
    last = fmean(rewards[-3:])
    context.record(
        dtype=str(task.dtype).removeprefix("torch."),
        first_reward=first,
        last_reward=last,
        rewards=[round(reward, 3) for reward in rewards],
        step_seconds=median(row["time/step"] for row in metrics),
    )
    expect(last - first >= LEAST_RISE, f"the reward went from {first:.2f} to {last:.2f}, and must rise by {LEAST_RISE}")
    skipped = sum(row["train/skipped"] for row in metrics)
    expect(skipped == 0, f"{skipped} updates had a gradient that was not finite")
    return metrics


def _learn_from_stale_tokens(context: Context, changes: dict[str, Any]) -> None:
    metrics = learn(context, Task(context), changes | {"rollout.max_staleness": MAX_STALENESS})
    staleness = max(row["rollout/staleness_max"] for row in metrics)
    context.record(staleness=staleness)
    expect(staleness > 0, "no token came from older weights, so the run was synchronous")
    expect(staleness <= MAX_STALENESS, f"a token was {staleness} steps old, over the bound of {MAX_STALENESS}")
