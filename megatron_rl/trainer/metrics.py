"""Derives a step's metrics from its results. docs/runs.md defines them."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from statistics import fmean

import numpy as np
import torch
from more_itertools import map_reduce

from megatron_rl.algorithms.totals import Metrics, means_by_name
from megatron_rl.batching.rank_batches import MiniBatches
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.experience.manager import Batch
from megatron_rl.runtime.devices import find_device
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.trainer.progress import StepResult, TrainingResult
from rollout.engine import Usage
from rollout.types import Sample, turns_of


def step_metrics(run_spec: RunSpec, ranks: int, result: StepResult) -> Metrics:
    metrics: Metrics = {"step": result.step, **result.saved_metrics}
    if result.training:
        metrics |= _training_metrics(run_spec, result.training)
    metrics |= {f"prompts/{name}": count for name, count in result.prompt_counts.items()}
    if result.rolled_back_to is not None:
        metrics["guard/rolled_back_to"] = result.rolled_back_to
    metrics |= result.sync_metrics
    metrics |= {f"time/{phase}": seconds for phase, seconds in result.seconds.items()}
    if result.engine_usage:
        metrics |= _speed_metrics(run_spec, ranks, metrics, result.engine_usage)
        metrics |= _server_metrics(result.engine_usage)
        metrics["perf/peak_memory_gib"] = result.peak_memory_bytes / 2**30
    if result.evaluation:
        metrics |= result.evaluation.metrics
    return metrics


def _training_metrics(run_spec: RunSpec, training: TrainingResult) -> Metrics:
    algorithm = run_spec.config.algorithm
    mini_batches = training.prepared.mini_batches
    if run_spec.config.is_supervised:
        metrics = _sft_metrics([group[0] for group in training.batch.groups])
    else:
        metrics = _sample_metrics(training.batch, mini_batches, algorithm)
    metrics |= training.prepared.metrics | training.update.metrics | training.rollout_metrics
    metrics["guard/tripped"] = len(training.guard_events)
    metrics["train/flops"] = training.update.flops
    if algorithm.reference_reset_steps or algorithm.reference_reset_kl:
        metrics["train/reference_reset"] = int(training.reference_was_reset)
    return metrics


def _sft_metrics(samples: Sequence[Sample]) -> Metrics:
    """Takes one sample of each row."""
    by_domain = {f"domain/{domain}/samples": len(own) for domain, own in _split_by("domain", samples).items()}
    return {"sft/rows": len(samples), **by_domain}


def _sample_metrics(batch: Batch, mini_batches: MiniBatches, algorithm: AlgorithmConfig) -> Metrics:
    """Rewards and lengths cover all of the step's groups, also those that were filtered out or over the budget."""
    samples = list(chain.from_iterable(batch.groups))
    examples = list(chain.from_iterable(mini_batches))
    metrics = {
        "rollout/prompts": len(batch.groups),
        "rollout/samples": len(samples),
        "rollout/tokens": sum(sample.size for sample in samples),
        "rollout/length": batch.mean_length,
        "rollout/truncated": fmean(sample.truncated for sample in samples),
    }
    has_rewards = algorithm.needs_rewards or any(sample.parts or sample.reward for sample in samples)
    if has_rewards:
        metrics = {"reward/mean": fmean(sample.reward for sample in samples)} | metrics
    if algorithm.needs_rewards:
        metrics["train/zero_advantage"] = fmean(not np.any(example.advantage) for example in examples)
    for split in ("domain", "data_source"):
        for name, own in _split_by(split, samples).items():
            metrics[f"{split}/{name}/samples"] = len(own)
            if has_rewards:
                metrics[f"{split}/{name}/reward"] = fmean(sample.reward for sample in own)
            metrics[f"{split}/{name}/length"] = fmean(sample.size for sample in own)
            metrics[f"{split}/{name}/truncated"] = fmean(sample.truncated for sample in own)
    if any(sample.sampled is not None for sample in samples):
        metrics["rollout/turns"] = fmean(len(turns_of(sample.response_ids, sample.sampled)) for sample in samples)
    metrics |= means_by_name(sample.metrics for sample in samples)
    if graded := [sample.parts for sample in samples if sample.parts]:
        metrics["reward/failed"] = fmean(sample.failed for sample in samples)
        for name in sorted({name for parts in graded for name in parts}):
            metrics[f"reward/parts/{name}"] = fmean(parts[name] for parts in graded if name in parts)
    if algorithm.token_budget:
        trained = sum(example.length for example in examples)
        metrics["budget/fill"] = trained / (algorithm.token_budget * algorithm.mini_batches)
        metrics["budget/surplus_tokens"] = sum(sample.size for sample in batch.samples) - trained
    return metrics


def _split_by(attribute: str, samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Samples for which the attribute is empty are left out."""
    name_of = attrgetter(attribute)
    return map_reduce(filter(name_of, samples), name_of)


def _speed_metrics(run_spec: RunSpec, ranks: int, step: Metrics, engine: Usage) -> Metrics:
    config = run_spec.config
    teraflops = step["train/flops"] / 1e12 / step["time/train"] / ranks
    metrics = {
        "perf/tokens_per_second": step["train/tokens"] / step["time/step"],
        "perf/train_tokens_per_second": step["train/tokens"] / step["time/train"],
        "perf/teraflops": teraflops,
    }
    if run_spec.trains_on_engine:
        metrics["time/engine_idle_share"] = max(0.0, 1 - engine.busy_seconds / step["time/step"])
        metrics["time/engine_responses"] = engine.response_seconds / step["time/step"]
        if not config.rollout.runs_ahead:
            metrics["perf/rollout_tokens_per_second"] = step["rollout/tokens"] / step["time/rollout"]
    device = find_device(run_spec.hardware.name) if run_spec.dtype == torch.bfloat16 else None
    if peak_teraflops := config.trainer.peak_teraflops or (device and device.teraflops):
        metrics["perf/mfu"] = teraflops / peak_teraflops
    return metrics


def _server_metrics(usage: Usage) -> Metrics:
    metrics = {}
    if usage.load_reports:
        metrics["engine/cache_use"] = usage.cache_use / usage.load_reports
        metrics["engine/queue"] = usage.queued / usage.load_reports
    if usage.requests:
        metrics["engine/lost_servers"] = usage.lost_servers
        metrics["engine/retractions"] = usage.retractions / usage.requests
        metrics["engine/cache_hits"] = usage.cached_tokens / usage.prefix_tokens
    return metrics
