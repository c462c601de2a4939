"""Trains the quickstart on three seeds, and measures the form and the correctness of its held-out answers apart.

Usage: python -m benchmarks.experiments.real_learning runs/real-learning [--plot PLOT.png]
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import megatron_rl

from .plots import Curves
from .runs import ONE_THREAD, SEEDS, Result, column, command_line, print_table, run_jobs


def named_number(record: dict[str, Any]) -> int | None:
    """The number that a well-formed answer names. That is one of the question's three, and the reply ends after it."""
    match = re.fullmatch(r"The largest is (\d+)\.?", record["response"])
    if not match or record["truncated"] or int(match[1]) not in numbers_asked(record):
        return None
    return int(match[1])


def numbers_asked(record: dict[str, Any]) -> list[int]:
    [question] = [message["content"] for message in record["messages"] if message["role"] == "user"]
    return [int(each) for each in re.findall(r"\d+", question)]


def scores(evaluation: Path) -> dict[str, float]:
    """These do not rely on the trainer's grader."""
    records = [json.loads(line) for line in (evaluation / "responses.jsonl").read_text().splitlines()]
    well_formed = [record for record in records if named_number(record)]
    right = [record for record in well_formed if named_number(record) == max(numbers_asked(record))]
    return {"well_formed": len(well_formed) / len(records), "right": len(right) / len(well_formed)}


def train(seed: int, folder: Path) -> Result:
    run = megatron_rl.train("quickstart", ONE_THREAD | {"trainer.seed": seed, "trainer.output_dir": folder})
    first, *_, last = sorted(folder.glob("eval/step_*"))
    return {"metrics": run.metrics, "before": scores(first), "after": scores(last)}


def row_of(seed: int, result: Result) -> list[object]:
    before = result["before"]
    after = result["after"]
    shares = [before["well_formed"], after["well_formed"], before["right"], after["right"]]
    peak = column(result["metrics"], "perf/peak_memory_gib").max()
    return [
        seed,
        *(f"{share:.1%}" for share in shares),
        f"{100 * (after['right'] - before['right']):.1f}",
        f"{peak:.1f}",
    ]


def plot(results: list[Result], target: Path) -> None:
    curves = Curves(rows=1, columns=3)
    runs = {"": [result["metrics"] for result in results]}
    curves.add("Reward in training", "reward/mean", runs)
    curves.add("Response length", "rollout/length", runs)
    panel = curves.next_panel("Greedy answers to held-out problems", "step")
    for colour, (name, label) in enumerate({"well_formed": "Well-formed", "right": "Right, among those"}.items()):
        for result in results:
            shares = [result["before"][name], result["after"][name]]
            own_label = label if result is results[0] else None
            panel.plot([0, result["metrics"][-1]["step"]], shares, f"C{colour + 1}o:", alpha=0.7, label=own_label)
    panel.set_ylim(0, 1.05)
    panel.legend()
    curves.save(target)


def main() -> None:
    options = command_line(__doc__)
    results = list(run_jobs(options.folder, {("seed", seed): partial(train, seed) for seed in SEEDS}).values())
    header = ["Seed", "Well-formed before", "After", "Right among the well-formed, before", "After", "Gain", "Peak GiB"]
    print_table(header, map(row_of, SEEDS, results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
