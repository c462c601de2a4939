"""Keeps the problems that a model sometimes solves. The others tie in every group, and so give no gradient."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from more_itertools import sliced

from megatron_rl.config import Config, config_tree
from megatron_rl.config.messages import validated
from megatron_rl.data.dataset import Dataset
from megatron_rl.data.problems import Problem, read_problems
from megatron_rl.tools.curation.filtering import FilterCounts, FilterResult, Results, apply_filter
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.evaluation.sampler import sampler
from megatron_rl.trainer.evaluation.selection import open_candidate
from megatron_rl.trainer.evaluation.statistics import is_right
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from moe.opening import open_model
from moe.reader import WeightReader
from rollout.engine import PollInterrupts

_log = logging.getLogger(__name__)
_RESPONSES_AT_ONCE = {"embedded": 1024, "sglang": 16384}

type PassCount = list[int]
"""How many of a problem's responses were right, and how many could be graded."""


def filter_by_pass_rate(
    config: Config, band: tuple[float, float], output: Path, workers: WorkerGroup, signals: StopSignals
) -> FilterCounts:
    """Keeps the problems whose pass rate lies in `band`.

    Counts are saved beside `output` as they come, so the same command resumes where it was cut off.
    """
    sampling = _as_evaluation(config)
    samples = config.rollout.group_size
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=output.parent) as scratch,
        sampler(sampling, open_candidate(config.model.source), workers, Path(scratch)) as evaluator,
        signals,
    ):
        progress_file = output.with_name(f"{output.name}.{_fingerprint(evaluator)}.progress")
        counts = _count_right(evaluator, samples, progress_file, signals.check)
    rows = (row for source in config.data.train for row in read_problems(source, config.data))
    result = apply_filter(rows, lambda problems: _filter(problems, evaluator.task.held_out, counts, band), output, True)
    progress_file.unlink()
    return result


def _as_evaluation(config: Config) -> Config:
    """A config that samples the training rows as training does, and grades them as evaluation does."""
    tree = config_tree(config)
    rollout = config.rollout
    unweighted = [{key: value for key, value in source if key != "weight"} for source in config.data.train]
    tree["data"] |= {"train": [], "eval": unweighted}
    tree["evaluation"] |= {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
    tree["evaluation"] |= {"max_new_tokens": None, "max_prompts": None, "samples": None}
    tree["trainer"]["val_only"] = True
    return validated(tree)


def _fingerprint(evaluator: Evaluator) -> str:
    """A hash of everything that the counts depend on."""
    config = evaluator.task.config
    dataset = evaluator.task.held_out
    sections = {"rollout", "reward", "evaluation", "environment", "sandbox", "judge"}
    unset = None if config.rollout.quantization else {"rollout": {"quantization"}}  # Earlier counts lack this key.
    settings = config.model_dump_json(include=sections, exclude=unset)
    weights = WeightReader(open_model(config.model.source)).fingerprint()
    text = f"{settings} {weights} {config.trainer.seed} {config.data.chat_template}"
    if variables := config.data.chat_template_kwargs:
        text += f" {sorted(variables.items())}"
    return hashlib.sha256(text.encode() + dataset.keys().tobytes()).hexdigest()[:12]


def _count_right(
    evaluator: Evaluator, samples: int, progress_file: Path, poll_interrupts: PollInterrupts
) -> list[PassCount]:
    """Samples and grades the problems that the progress file has no count for yet."""
    rows = len(evaluator.task.held_out)
    saved = progress_file.read_bytes() if progress_file.exists() else b""
    complete_lines = saved[: saved.rfind(b"\n") + 1]  # A kill may have torn the last line.
    counts = [count for line in complete_lines.splitlines() for count in json.loads(line)]
    at_once = max(1, _RESPONSES_AT_ONCE[evaluator.task.config.rollout.engine] // samples)
    with progress_file.open("ab", buffering=0) as file:
        file.truncate(len(complete_lines))
        for batch in sliced(range(len(counts), rows), at_once):
            _log.info("Sampling problems %d to %d of %d", batch.start + 1, batch.stop, rows)
            graded = evaluator.rewards(batch, samples, poll_interrupts)
            new = [[sum(map(is_right, rewards)), sum(not reward.error for reward in rewards)] for rewards in graded]
            file.write(json.dumps(new).encode() + b"\n")
            counts += new
    return counts


def _filter(
    problems: Iterator[Problem], sampled: Dataset, counts: list[PassCount], band: tuple[float, float]
) -> Results:
    """Pairs each problem with its count. `sampled` has the same problems in order, less the unusable ones."""
    number = 0
    for problem in problems:
        expected = sampled[number] if number < len(sampled) else None
        if expected and expected.place == problem.place and expected.messages == problem.messages:
            yield problem, _result_for(*counts[number], band=band)
            number += 1
        else:
            yield problem, FilterResult("unusable", "it is too long, or has no answer or no tests")


def _result_for(right: int, graded: int, *, band: tuple[float, float]) -> FilterResult | None:
    if not graded:
        return FilterResult("the grader failed", keep=True)
    if band[0] <= right / graded <= band[1]:
        return None
    return FilterResult("too hard" if right / graded < band[0] else "too easy", f"{right} of {graded} right")
