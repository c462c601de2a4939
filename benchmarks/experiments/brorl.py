"""BroRL's claim: after a plateau, more responses to each prompt gain more than more steps, at equal samples.

Usage: python -m benchmarks.experiments.brorl runs/brorl [--plot PLOT.png]
"""

import math
from functools import partial
from pathlib import Path

import numpy as np

import megatron_rl

from .plots import Curves, Rows
from .runs import SEEDS, Result, Settings, by_seed, column, command_line, print_table, run_jobs
from .sorting import Sorting

RATE = 1.5e-4
PLATEAU_STEPS = 320
MORE_STEPS = 256
WIDENING = 8
WIDE = {"trainer.steps": MORE_STEPS // WIDENING, "rollout.group_size": 8 * WIDENING}
SETTINGS: dict[str, Settings] = {
    "More steps": {"trainer.steps": MORE_STEPS},
    "Wide groups, scaled rate": WIDE | {"optimizer.lr": RATE * math.sqrt(WIDENING)},
    "Wide groups": WIDE,
    # As large a batch as the wide groups', which tells their effect from that of a gradient with less noise.
    "More prompts": {"trainer.steps": MORE_STEPS // WIDENING, "rollout.prompts": 8 * WIDENING},
}
# Each setting starts with a new optimizer, whose first updates would otherwise be its largest.
WARM_UP = {"optimizer.warmup_updates": 8}


def train(task: Sorting, settings: Settings, seed: int, folder: Path) -> Result:
    everything = task.settings(folder, seed) | {"optimizer.lr": RATE} | WARM_UP | settings
    metrics = megatron_rl.train(everything).metrics
    model = folder / "hf"
    return {"metrics": metrics, "accuracy": task.accuracy_of_model(model), "model": str(model)}


def samples_so_far(rows: Rows) -> np.ndarray:
    return column(rows, "rollout/samples").cumsum()


def row_of(name: str, results: list[Result], plateaus: list[Result]) -> list[object]:
    def means(metric: str) -> list[float]:
        return [column(result["metrics"], metric).mean() for result in results]

    gains = [100 * (after["accuracy"] - before["accuracy"]) for after, before in zip(results, plateaus, strict=True)]
    accuracy = np.mean([result["accuracy"] for result in results])
    return [name, f"{accuracy:.1%}", by_seed(gains, "+.1f"), f"{np.mean(means('train/zero_advantage')):.0%}"]


def main() -> None:
    options = command_line(__doc__)
    task = Sorting(options.folder)
    task.prepare()
    first = {("plateau", seed): partial(train, task, {"trainer.steps": PLATEAU_STEPS}, seed) for seed in SEEDS}
    plateaus = list(run_jobs(options.folder, first).values())
    later = {
        # Another seed draws other prompts than those that led to the plateau.
        (name, seed): partial(train, task, settings | {"model.path": plateau["model"]}, 100 + seed)
        for seed, plateau in zip(SEEDS, plateaus, strict=True)
        for name, settings in SETTINGS.items()
    }
    found = run_jobs(options.folder, later)
    results = {name: [found[name, seed] for seed in SEEDS] for name in SETTINGS}

    print("Held-out accuracy on the plateau:", by_seed(plateau["accuracy"] for plateau in plateaus))
    quarters = [[part.mean() for part in np.split(column(each["metrics"], "reward/mean"), 4)] for each in plateaus]
    print("Its mean reward, by quarter of its steps:", np.mean(quarters, 0).round(3), end="\n\n")
    header = ["Setting", "Held-out accuracy", "Gain in points (by seed)", "Responses with zero advantage"]
    print_table(header, (row_of(name, results[name], plateaus) for name in SETTINGS))
    if options.plot:
        curves = Curves(rows=1, columns=3)
        runs = {name: [result["metrics"] for result in results[name]] for name in SETTINGS}
        curves.add("Reward, up to the plateau", "reward/mean", {"": [each["metrics"] for each in plateaus]}, points=16)
        curves.add("Reward after it", "reward/mean", runs, "samples", samples_so_far, points=8)
        curves.add("Entropy after it", "train/entropy", runs, "samples", samples_so_far, points=8)
        curves.save(options.plot)


if __name__ == "__main__":
    main()
