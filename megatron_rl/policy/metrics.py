"""The metrics of updates, from the sums that the ranks report. docs/runs.md defines them."""

import math
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

import numpy as np

from megatron_rl.algorithms.totals import Metrics, combine
from megatron_rl.batching.examples import Example
from megatron_rl.batching.rank_batches import MiniBatches
from megatron_rl.workers.actor_group import Gradient

_PER_TOKEN = {
    "train/entropy": "entropy",
    "train/kl": "kl",
    "teacher/kl": "teacher_kl",
    "train/masked_share": "masked",
    "router/shift_weight": "shift_weight",
}
_PER_UPDATE = {"train/loss": "loss", "router/balance_loss": "balance_loss", "router/z_loss": "z_loss"}


def update_metrics(gradients: Sequence[Gradient], skipped: Sequence[Example] = ()) -> Metrics:
    """`skipped` examples count in these updates' losses, but no rank computed them, since their advantage is zero."""
    norms = [gradient.norm for gradient in gradients]
    sums = combine(gradient.sums for gradient in gradients)
    metrics = {
        "train/tokens": sums["tokens"] + sum(example.length for example in skipped),
        "train/computed_tokens": sums["tokens"],
        "train/updates": len(norms),
        "train/skipped": sum(not math.isfinite(norm) for norm in norms),
        "train/grad_norm": fmean(norms),
    }
    metrics |= {name: sums[key] / sums["tokens"] for name, key in _PER_TOKEN.items() if key in sums}
    metrics |= {name: sums[key] / len(norms) for name, key in _PER_UPDATE.items() if key in sums}
    for name, total in sums.items():
        if name.startswith(("domain/", "teacher/")):
            tokens = sums[f"{name.rpartition('/')[0]}/tokens"]
            metrics[name] = tokens if name.endswith("/tokens") else total / tokens
        elif name.startswith("dpo/") and sums["pairs"]:
            metrics[name] = total / sums["pairs"]
    for example in skipped:
        if domain := example.sample.domain:
            metrics[f"domain/{domain}/tokens"] = metrics.get(f"domain/{domain}/tokens", 0) + example.length
    if "clipped" in sums:  # A clip has no gradient to remove from a skipped token.
        metrics["train/clip_share"] = sums["clipped"] / metrics["train/tokens"]
    if compared := sums.get("mismatch_tokens"):
        metrics["mismatch/kl"] = sums["mismatch"] / compared
        metrics["mismatch/max"] = sums["mismatch_peak"]
        metrics["mismatch/ess"] = sums["rho"] ** 2 / (compared * sums["rho_squared"])
        metrics["mismatch/extreme_share"] = sums["extreme"] / compared
    return metrics


def sampling_mask_metrics(mini_batches: MiniBatches) -> Metrics:
    """The sizes of the sets that the trained tokens were drawn from, if any has one."""
    examples = chain.from_iterable(mini_batches)
    sizes = [mask.sizes[each.trained] for each in examples if (mask := each.sample.sampling_mask)]
    sets = sum(map(np.count_nonzero, sizes))
    if not sets:
        return {}
    return {
        "train/kept_ids": sum(int(each.sum()) for each in sizes) / int(sets),
        "train/kept_ids_max": max(int(each.max()) for each in sizes),
    }
