"""Keeps the problems that a model sometimes solves. The others tie in every group, and so give no gradient."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.config import Config, config_tree
from megatron_rl.config.messages import validated
from megatron_rl.data.dataset import Dataset
from megatron_rl.data.problems import Problem, read_problems
from megatron_rl.tools.curation.filtering import FilterResult, Tally, sift
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.evaluation.sampler import sampler
from megatron_rl.trainer.evaluation.selection import open_candidate
from megatron_rl.trainer.evaluation.statistics import is_right
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from moe.opening import open_model
from moe.reader import WeightReader

_log = logging.getLogger(__name__)
_RESPONSES_AT_ONCE = {"embedded": 1024, "sglang": 16384}

type Count = list[int]
"""A problem's right responses, and those that could be graded."""


def filter_by_pass_rate(
    config: Config, band: tuple[float, float], output: Path, workers: WorkerGroup, signals: StopSignals
) -> Tally:
    """Counts are noted beside `output` as they come, so the same command goes on where it was cut off."""
    sampling = _as_evaluation(config)
    samples = config.rollout.group_size
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=output.parent) as scratch,
        sampler(sampling, open_candidate(config.model.path), workers, Path(scratch)) as evaluator,
        signals,
    ):
        notes = output.with_name(f"{output.name}.{_identity(evaluator)}.progress")
        counts = _count(evaluator, samples, notes, signals.check)
    rows = (row for source in config.data.train for row in read_problems(source, config.data))
    tally = sift(rows, lambda problems: _judged(problems, evaluator.task.held_out, counts, band), output, True)
    notes.unlink()
    return tally


def _as_evaluation(config: Config) -> Config:
    """Sampled as in training, and graded as in evaluation: right or wrong."""
    tree = config_tree(config)
    rollout = config.rollout
    unweighted = [{key: value for key, value in source if key != "weight"} for source in config.data.train]
    tree["data"] |= {"train": [], "eval": unweighted}
    tree["evaluation"] |= {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
    tree["evaluation"] |= {"max_new_tokens": None, "max_prompts": None, "samples": None}
    tree["trainer"]["val_only"] = True
    return validated(tree)


def _identity(evaluator: Evaluator) -> str:
    """Of all that the counts depend on."""
    config = evaluator.task.config
    dataset = evaluator.task.held_out
    settings = config.model_dump_json(include={"rollout", "reward", "evaluation", "environment", "sandbox", "judge"})
    weights = WeightReader(open_model(config.model.path)).fingerprint()
    text = f"{settings} {weights} {config.trainer.seed} {config.data.chat_template}"
    return hashlib.sha256(text.encode() + dataset.keys().tobytes()).hexdigest()[:12]


def _count(evaluator: Evaluator, samples: int, notes: Path, poll_interrupts: Callable[[], None]) -> list[Count]:
    rows = len(evaluator.task.held_out)
    whole = notes.read_bytes().rpartition(b"\n")[0] if notes.exists() else b""
    counts: list[Count] = [count for line in whole.splitlines() for count in json.loads(line)]
    at_once = max(1, _RESPONSES_AT_ONCE[evaluator.task.config.rollout.engine] // samples)
    with notes.open("ab", buffering=0) as file:
        file.truncate(len(whole) + bool(whole))  # A kill may have torn the last line.
        while len(counts) < rows:
            _log.info("Sampling problems %d to %d of %d", len(counts) + 1, min(rows, len(counts) + at_once), rows)
            graded = evaluator.grades(range(rows)[len(counts) :][:at_once], samples, poll_interrupts)
            new = [[sum(map(is_right, own)), sum(not grade.error for grade in own)] for own in graded]
            file.write(json.dumps(new).encode() + b"\n")
            counts += new
    return counts


def _judged(
    problems: Iterator[Problem], sampled: Dataset, counts: list[Count], band: tuple[float, float]
) -> Iterator[tuple[Problem, FilterResult | None]]:
    number = 0
    for problem in problems:
        if (
            number < len(sampled)
            and sampled[number].place == problem.place
            and sampled[number].messages == problem.messages
        ):
            yield problem, _verdict(*counts[number], band=band)
            number += 1
        else:
            yield problem, FilterResult("unusable", "it is too long, or has no answer or no tests")


def _verdict(right: int, graded: int, *, band: tuple[float, float]) -> FilterResult | None:
    if not graded:
        return FilterResult("the grader failed", keep=True)
    if band[0] <= right / graded <= band[1]:
        return None
    return FilterResult("too hard" if right / graded < band[0] else "too easy", f"{right} of {graded} right")
