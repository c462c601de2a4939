"""Opens a gap between engine and trainer until plain GRPO degrades, and tries each stabiliser on the same seeds.

Usage: python -m benchmarks.experiments.collapse runs/collapse [--plot PLOT.png]
"""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

import megatron_rl
from megatron_rl.tracking.health import HealthMonitor

from .plots import Curves, Rows
from .runs import SEEDS, Result, Settings, by_seed, column, command_line, print_table, run_folder, run_jobs
from .sorting import Sorting

RATE = 1e-4
SCHEDULE = {"trainer.steps": 64, "rollout.prompts": 32, "algorithm.updates_per_rollout": 4, "optimizer.lr": RATE}
ROUNDING = {"rollout.quantization": "fp8", "algorithm.correction": "none"}
GAP = ROUNDING | {"rollout.mode": "async", "rollout.max_staleness": 8}
"""A token is trained on up to 35 updates after FP8-rounded weights have sampled it."""
R3 = {"router.replay": "rollout"}
GSPO = {"algorithm.name": "gspo"}
IMPORTANCE = {"algorithm.correction": "importance"}
ICEPOP = {"algorithm.correction": "icepop"}

SMALLER_GAPS: dict[str, Settings] = {
    "No gap": {},
    "FP8 rounding alone": ROUNDING,
    "FP8 rounding and R3": ROUNDING | R3,
    "Staleness 1 and importance weights": GAP | IMPORTANCE | {"rollout.max_staleness": 1},
    "Staleness 4 and importance weights": GAP | IMPORTANCE | {"rollout.max_staleness": 4},
}
STABILISERS: dict[str, Settings] = {
    "R3": GAP | R3,
    "R2": GAP | {"router.replay": "trainer"},
    "Frozen router": GAP | {"router.freeze": True},
    "Rollback": GAP | {"guard.action": "rollback", "trainer.save_every": 4},
    "IcePop": GAP | ICEPOP,
    "R3 and IcePop": GAP | R3 | ICEPOP,
    "Importance weights": GAP | IMPORTANCE,
    "GSPO": GAP | GSPO,
    "GSPO and importance weights": GAP | GSPO | IMPORTANCE,
    # GSPO's narrow clip slows the policy's drift. So does this, with no stabiliser at all.
    "A quarter of the rate": GAP | {"optimizer.lr": RATE / 4},
}
PLAIN = "Plain GRPO"
SETTINGS = SMALLER_GAPS | {PLAIN: GAP} | STABILISERS

EARLY_STEPS = 16
LATE_STEPS = 16
SMOOTHING_STEPS = 8
FALL = 0.1
LOW_AGREEMENT = 0.9


def train(task: Sorting, settings: Settings, seed: int, folder: Path) -> Result:
    was_ended = False
    try:
        megatron_rl.train(task.settings(folder, seed) | SCHEDULE | settings)
    except megatron_rl.TrainingError as error:
        if "the run collapsed" not in str(error):
            raise
        was_ended = True
    metrics = megatron_rl.Run(folder).metrics
    return {"metrics": metrics, "accuracy": task.accuracy_of_run(folder), "was_ended": was_ended}


def with_wrong_experts(task: Sorting, folder: Path) -> Result:
    """The starting model, with each token sent to the wrong experts. Were they alike, nothing would change."""
    shutil.copytree(task.model, folder, dirs_exist_ok=True)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(task.model / file.name)
        routers = {name: each.roll(1, 0) for name, each in tensors.items() if name.endswith("mlp.gate.weight")}
        save_file(tensors | routers, file)
    return {"accuracy": task.accuracy_of_model(folder)}


def step_of_fall(rows: Rows) -> int | None:
    """The first step at which the mean reward of the last `SMOOTHING_STEPS` is more than `FALL` below its best."""
    means = np.convolve(column(rows, "reward/mean"), np.ones(SMOOTHING_STEPS) / SMOOTHING_STEPS, "valid")
    fallen = np.flatnonzero(means < np.maximum.accumulate(means) - FALL)
    return int(fallen[0]) + SMOOTHING_STEPS if len(fallen) else None


def step_of_mismatch_warning(rows: Rows) -> int | None:
    monitor = HealthMonitor()
    for row in rows:
        monitor.observe(dict(row))
        if any(finding.cause == "mismatch" for finding in monitor.findings()):
            return int(row["step"])
    return None


def step_of_low_agreement(rows: Rows) -> int | None:
    return next((int(row["step"]) for row in rows if row["router/agreement"] < LOW_AGREEMENT), None)


def guard_trips(run: Path) -> list[dict[str, Any]]:
    log = run / "guard.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def step_of_first_trip(trips: list[dict[str, Any]]) -> int | None:
    return trips[0]["step"] if trips else None


def row_of(name: str, results: list[Result], trips: list[list[dict[str, Any]]]) -> list[object]:
    runs = [result["metrics"] for result in results]

    def late(metric: str) -> float:
        return float(np.mean([column(rows, metric)[-LATE_STEPS:].mean() for rows in runs]))

    def steps(each_seed: Iterable[int | None]) -> str:
        return ", ".join(str(step or "-") for step in each_seed)

    ended = sum(result["was_ended"] for result in results)
    return [
        f"{name}, which ended {ended} of the runs" if ended else name,
        by_seed((result["accuracy"] for result in results), ".0%"),
        # A degraded run swings, so its last model alone ranks the settings poorly.
        by_seed((column(rows, "reward/mean")[EARLY_STEPS:].mean() for rows in runs), ".2f"),
        f"{late('mismatch/kl'):.2g}",
        f"{late('router/agreement'):.2f}",
        steps(map(step_of_fall, runs)),
        steps(map(step_of_mismatch_warning, runs)),
        steps(map(step_of_first_trip, trips)),
    ]


def tally(alarms: Iterable[int | None], falls: Iterable[int | None]) -> list[str]:
    """How often an alarm came before the reward fell, and how often it came in a run whose reward never fell."""
    runs = list(zip(alarms, falls, strict=True))
    in_time = [alarm is not None and alarm < fall for alarm, fall in runs if fall]
    needless = [alarm is not None for alarm, fall in runs if not fall]
    return [f"{sum(each)} of {len(each)}" for each in (in_time, needless)]


def print_alarms(runs: list[Rows], trips: list[list[dict[str, Any]]]) -> None:
    falls = [step_of_fall(rows) for rows in runs]
    alarms = {
        "The `mismatch` warning": map(step_of_mismatch_warning, runs),
        f"`router/agreement` below {LOW_AGREEMENT}": map(step_of_low_agreement, runs),
        "The collapse guard": map(step_of_first_trip, trips),
    }
    header = ["Alarm", "Came before the reward fell", "Came though the reward never fell"]
    print_table(header, ([name, *tally(steps, falls)] for name, steps in alarms.items()))
    print("What tripped the guard:", dict(Counter(trip["figure"] for own in trips for trip in own)))


def plot(results: dict[str, list[Result]], target: Path) -> None:
    def runs(*names: str) -> dict[str, list[Rows]]:
        return {name: [result["metrics"] for result in results[name]] for name in names}

    curves = Curves(rows=3, columns=4)
    gaps = runs(PLAIN, "FP8 rounding alone")
    curves.add("Reward", "reward/mean", gaps, points=16, ylim=(0, 1))
    for metric in ("mismatch/kl", "router/agreement", "router/imbalance"):
        curves.add(metric, metric, gaps, points=16)
    for name in [name for name in STABILISERS if " and " not in name]:
        curves.add("Reward", "reward/mean", runs(PLAIN, name), points=16, ylim=(0, 1))
    curves.save(target)


def main() -> None:
    options = command_line(__doc__)
    task = Sorting(options.folder)
    print(f"Held-out accuracy at the start: {task.prepare():.1%}")
    [wrong] = run_jobs(options.folder, {("wrong", "experts"): partial(with_wrong_experts, task)}).values()
    print(f"The same with the wrong experts: {wrong['accuracy']:.1%}")
    jobs = {(name, seed): partial(train, task, SETTINGS[name], seed) for seed in SEEDS for name in SETTINGS}
    found = run_jobs(options.folder, jobs)
    results = {name: [found[name, seed] for seed in SEEDS] for name in SETTINGS}
    trips = {name: [guard_trips(run_folder(options.folder, (name, seed))) for seed in SEEDS] for name in SETTINGS}

    figures = ["Held-out accuracy", "Mean reward", "`mismatch/kl`", "`router/agreement`"]
    header = ["Setting", *figures, "Reward falls", "`mismatch` warns", "Guard trips"]
    print_table(header, (row_of(name, results[name], trips[name]) for name in SETTINGS))
    print_alarms(
        [result["metrics"] for name in SETTINGS for result in results[name]],
        [own for name in SETTINGS for own in trips[name]],
    )
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
