"""A step's metrics, from its samples and from the ranks' sums. docs/runs.md defines them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from statistics import fmean

import numpy as np

from megatron_rl.batching.shares import Example
from megatron_rl.collection.source import Batch
from megatron_rl.config.algorithm import AlgorithmConfig
from rollout.engine import Usage
from rollout.types import Sample, turns_of

_PER_TOKEN = {
    "train/entropy": "entropy",
    "train/kl": "kl",
    "train/clip_share": "clipped",
    "train/masked_share": "masked",
    "router/shift_weight": "shift_weight",
}
_OF_SAMPLES: dict[str, Callable[[list[Sample]], float]] = {
    "samples": len,
    "reward": lambda own: fmean(sample.reward for sample in own),
    "length": lambda own: fmean(sample.size for sample in own),
    "truncated": lambda own: fmean(sample.truncated for sample in own),
}
_PER_UPDATE = {"train/loss": "loss", "router/balance_loss": "balance_loss", "router/z_loss": "z_loss"}


def sample_metrics(
    batch: Batch, mini_batches: Sequence[Sequence[Example]], algorithm: AlgorithmConfig
) -> dict[str, float]:
    samples, examples = [*chain.from_iterable(batch.groups)], [*chain.from_iterable(mini_batches)]
    generated, trained = sum(sample.size for sample in samples), sum(each.length for each in examples)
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


def update_metrics(norms: Sequence[float], sums: Mapping[str, float]) -> dict[str, float]:
    """`norms` has each update's gradient norm, and `sums` are over all of them."""
    metrics = {
        "train/tokens": sums["tokens"],
        "train/updates": len(norms),
        "train/skipped": sum(not math.isfinite(norm) for norm in norms),
        "train/grad_norm": fmean(norms),
    }
    metrics |= {name: sums[key] / sums["tokens"] for name, key in _PER_TOKEN.items() if key in sums}
    metrics |= {name: sums[key] / len(norms) for name, key in _PER_UPDATE.items() if key in sums}
    for name in (name for name in sums if name.startswith("domain/")):
        tokens = sums[f"{name.rpartition('/')[0]}/tokens"]
        metrics[name] = tokens if name.endswith("/tokens") else sums[name] / tokens
    if compared := sums["mismatch_tokens"]:
        metrics["mismatch/kl"] = sums["mismatch"] / compared
        metrics["mismatch/max"] = sums["mismatch_peak"]
        metrics["mismatch/ess"] = sums["rho"] ** 2 / (compared * sums["rho_squared"])
        metrics["mismatch/extreme_share"] = sums["extreme"] / compared
    return metrics


def engine_metrics(before: Usage, after: Usage, seconds: float) -> dict[str, float]:
    return {
        "time/engine_idle_share": max(0.0, 1 - (after.busy_seconds - before.busy_seconds) / seconds),
        "time/engine_responses": (after.response_seconds - before.response_seconds) / seconds,
    }
