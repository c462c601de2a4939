"""A step's metrics, from its samples and from the ranks' sums. docs/runs.md defines them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from statistics import fmean

import numpy as np

from megatron_rl.batching.rank_batches import Example
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.experience.manager import Batch
from rollout.engine import Usage
from rollout.types import Sample, turns_of

_OF_SAMPLES: dict[str, Callable[[list[Sample]], float]] = {
    "samples": len,
    "reward": lambda own: fmean(sample.reward for sample in own),
    "length": lambda own: fmean(sample.size for sample in own),
    "truncated": lambda own: fmean(sample.truncated for sample in own),
}


def sample_metrics(
    batch: Batch, mini_batches: Sequence[Sequence[Example]], algorithm: AlgorithmConfig
) -> dict[str, float]:
    samples = [*chain.from_iterable(batch.groups)]
    examples = [*chain.from_iterable(mini_batches)]
    generated = sum(sample.size for sample in samples)
    trained = sum(each.length for each in examples)
    if algorithm.name == "sft":
        return {"sft/rows": len(samples)} | _by_domain(samples, {"samples": len})
    metrics = {
        "reward/mean": fmean(sample.reward for sample in samples),
        "rollout/prompts": len(batch.groups),
        "rollout/samples": len(samples),
        "rollout/tokens": generated,
        "rollout/length": generated / len(samples),
        "rollout/truncated": fmean(sample.truncated for sample in samples),
        "train/zero_advantage": fmean(not np.any(example.advantage) for example in examples),
    }
    metrics |= _by_domain(samples, _OF_SAMPLES)
    if any(sample.sampled is not None for sample in samples):
        metrics["rollout/turns"] = fmean(len(turns_of(sample.response_ids, sample.sampled)) for sample in samples)
    if graded := [sample.parts for sample in samples if sample.parts]:
        metrics["reward/failed"] = fmean(sample.failed for sample in samples)
        for name in sorted({name for parts in graded for name in parts}):
            metrics[f"reward/parts/{name}"] = fmean(parts[name] for parts in graded if name in parts)
    if algorithm.token_budget:
        fill = trained / (algorithm.token_budget * algorithm.mini_batches)
        surplus = sum(sample.size for sample in batch.samples) - trained
        metrics |= {"budget/fill": fill, "budget/surplus_tokens": surplus}
    return metrics


def _by_domain(samples: Sequence[Sample], figures: Mapping[str, Callable[[list[Sample]], float]]) -> dict[str, float]:
    domains: dict[str, list[Sample]] = {}
    for sample in (sample for sample in samples if sample.domain):
        domains.setdefault(sample.domain, []).append(sample)
    return {f"domain/{domain}/{name}": read(own) for domain, own in domains.items() for name, read in figures.items()}


def engine_metrics(before: Usage, after: Usage, seconds: float) -> dict[str, float]:
    return {
        "time/engine_idle_share": max(0.0, 1 - (after.busy_seconds - before.busy_seconds) / seconds),
        "time/engine_responses": (after.response_seconds - before.response_seconds) / seconds,
    }
