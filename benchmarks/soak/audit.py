"""The audit of a soak's folder."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .evidence import Evidence, read_evidence, read_rows
from .mismatch import logprob_gaps
from .prompts import check_prompts, count_fates, find_fates

_LARGEST_GAP = 1e-4
_LARGEST_KL = 1e-3
"""Of `mismatch/kl`, which includes stale tokens."""


class Report(NamedTuple):
    figures: dict[str, float]
    problems: list[str]


def audit(folder: Path) -> Report:
    journal = read_rows(folder / "journal.jsonl")
    faults = [entry for entry in journal if entry["kind"] == "fault"]
    problems = [entry["text"] for entry in journal if entry["kind"] == "problem"]
    if len(faults) != journal[0]["faults"] or not any(entry["kind"] == "end" for entry in journal):
        problems.append(f"the soak broke off after {len(faults)} of {journal[0]['faults']} faults")
    figures = {"minutes": round(journal[-1]["seconds"] / 60, 1), "faults": len(faults)}
    figures |= Counter(f"faults in the {fault['phase']}" for fault in faults)
    if not any(folder.glob("run/checkpoints/step_*")) or not any(folder.glob("run/rollouts/step_*")):
        return Report(figures, [*problems, "the run has saved no step"])

    evidence = read_evidence(folder)
    fates = find_fates(evidence)
    gaps = logprob_gaps(evidence)
    problems += [*_check_steps(evidence), *check_prompts(evidence, fates), *_check_mismatch(evidence, gaps)]
    figures["steps"] = evidence.last_step
    figures |= {f"prompts {name}": count for name, count in sorted(count_fates(fates).items())}
    figures["tokens compared with transformers"] = sum(map(len, gaps.values()))
    figures["largest log-prob gap"] = max((float(each.max()) for each in gaps.values()), default=0)
    figures["largest mismatch/kl"] = max((row["mismatch/kl"] or 0 for row in evidence.metrics), default=0)
    return Report(figures, problems)


def _check_steps(evidence: Evidence) -> Iterator[str]:
    last = evidence.last_step
    # A run that stops between a step's update and its row keeps that row in the checkpoint.
    waiting = [last] if evidence.last_parts["progress"]["unreported"] else []
    records = {
        "metrics.jsonl": [row["step"] for row in evidence.metrics] + waiting,
        "routers.jsonl": [row["step"] for row in evidence.routers],
        "rollouts/": list(evidence.rollouts),
    }
    for name, steps in records.items():
        if steps != list(range(1, last + 1)):
            counts = Counter(steps)
            wrong = {step: counts[step] for step in {*steps, *range(1, last + 1)} if counts[step] != (step <= last)}
            yield f"{name} should have steps 1 to {last} once each and in order. Times by step: {wrong}"
    if (updates := evidence.last_parts["policy"]["updates"]) != last:
        yield f"the policy has had {updates} updates in {last} steps"
    budget = evidence.config["algorithm"]["token_budget"]
    for row in evidence.metrics:
        if row["train/tokens"] != budget:
            yield f"step {row['step']} trained on {row['train/tokens']} tokens, and the budget is {budget}"


def _check_mismatch(evidence: Evidence, gaps: dict[int, np.ndarray]) -> Iterator[str]:
    if not gaps:
        yield "no token was sampled with a checkpoint's weights, so none could be compared"
    for step, each in gaps.items():
        if not each.max() < _LARGEST_GAP:
            yield f"a log-prob from the weights of step {step} is {each.max():.2g} away from transformers'"
    for row in evidence.metrics:
        if row["mismatch/kl"] is None or row["mismatch/kl"] > _LARGEST_KL:
            yield f"step {row['step']} has mismatch/kl={row['mismatch/kl']}"
