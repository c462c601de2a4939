"""C3PO against GRPO on two data-parallel ranks, while response lengths drift and then shrink to a fifth.

Usage: python -m benchmarks.experiments.c3po runs/c3po [--plot PLOT.png]

It measures time, so it makes one run at a time, and needs two idle cores.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import megatron_rl
from megatron_rl.workers.torchrun import INIT_METHOD_VARIABLE

from .plots import Curves
from .runs import SEEDS, Result, Settings, by_seed, column, command_line, print_table, run_jobs
from .sorting import Sorting

RANKS = 2
LETTERS = ((16, 20), (20, 24), (12, 16), (7, 10), (3, 5), (3, 5))
"""The shortest and the longest string of each stage. Both algorithms meet the same lengths in the same steps."""
STEPS_IN_A_STAGE = 16
# Ring-lite's regularisers. They also make the trainer compute the groups whose rewards tie.
SHARED = {"optimizer.lr": 1.5e-4, "algorithm.kl_coef": 1e-3, "algorithm.entropy_coef": 5e-4}
SETTINGS: dict[str, Settings] = {
    "GRPO": {"algorithm.name": "grpo"},
    "C3PO": {"algorithm.name": "c3po", "algorithm.token_budget": 816},  # GRPO's mean over the run.
}


def stages(task: Sorting) -> list[Settings]:
    return [
        {
            "data": {"train": str(task.write_prompts(task.folder / f"stage-{number}.jsonl", 1000, *letters))},
            "trainer": {"steps": STEPS_IN_A_STAGE},
            "carry_optimizer": number > 0,
            "carry_reference": number > 0,
        }
        for number, letters in enumerate(LETTERS)
    ]


def train_on_ranks(settings: Settings) -> list[list[float]]:
    """Returns each rank's seconds in each update. As in scripts/torchrun.sh, the ranks meet through files."""
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "config.yaml")).write_text(json.dumps(settings, default=str))
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", INIT_METHOD_VARIABLE: f"file://{scratch}/ranks"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch}/agents"]
        rank = ["-m", "benchmarks.experiments.timed_rank", str(config), scratch]
        command = [*torchrun, *rendezvous, "--local-addr=127.0.0.1", *rank]
        subprocess.run(command, env=os.environ | variables, stdout=sys.stdout, stderr=sys.stdout, check=True)
        return [json.loads(Path(scratch, f"{rank}.json").read_text()) for rank in range(RANKS)]


def train(task: Sorting, settings: Settings, seed: int, folder: Path) -> Result:
    shutil.rmtree(folder, ignore_errors=True)  # A resumed run would lack the times of its earlier updates.
    seconds = np.array(train_on_ranks(task.settings(folder, seed) | SHARED | settings | {"stages": stages(task)}))
    metrics = megatron_rl.Run(folder).metrics
    for row, by_rank in zip(metrics, seconds.T, strict=True):
        row["slowest_rank"] = by_rank.max()
        row["rank_gap"] = 1 - by_rank.min() / by_rank.max()
    return {"metrics": metrics, "accuracy": task.accuracy_of_model(folder / "hf")}


def figures(result: Result) -> dict[str, float]:
    # A stage's first step builds the trainer's buffers, so it says nothing about the algorithm.
    rows = [row for number, row in enumerate(result["metrics"]) if number % STEPS_IN_A_STAGE]
    tokens = column(rows, "train/tokens")
    norms = column(rows, "train/grad_norm").reshape(len(LETTERS), -1)
    # Unlike a spread, a median is not moved by one pause of Python's garbage collector.
    usual_seconds = np.median(column(rows, "time/train").reshape(len(LETTERS), -1), axis=1)

    def spread(metric: str) -> float:
        values = column(rows, metric)
        return float(100 * values.std() / values.mean())

    return {
        "Spread of the tokens in an update, %": spread("train/tokens"),
        "Spread of an update's time, %": spread("time/train"),
        "Spread of a whole step's time, %": spread("time/step"),
        "An update's median time, slowest stage over fastest": usual_seconds.max() / usual_seconds.min(),
        "Time for which the faster rank waits, %": 100 * column(rows, "rank_gap").mean(),
        "Gradient norm in the first stage": norms[0].mean(),
        "Gradient norm in the last stage": norms[-1].mean(),
        "Sampled tokens that are trained on, %": 100 * tokens.sum() / column(rows, "rollout/tokens").sum(),
        "Held-out accuracy on all lengths, %": 100 * result["accuracy"],
    }


def main() -> None:
    options = command_line(__doc__)
    task = Sorting(options.folder, shortest=3, longest=24, sft_steps=400)
    print(f"Held-out accuracy at the start: {task.prepare():.1%}")
    jobs = {(name, seed): partial(train, task, SETTINGS[name], seed) for seed in SEEDS for name in SETTINGS}
    results = run_jobs(options.folder, jobs, at_once=1)
    found = {name: [figures(results[name, seed]) for seed in SEEDS] for name in SETTINGS}

    def row_of(label: str) -> list[str]:
        return [label, *(by_seed((each[label] for each in found[name]), ".1f") for name in SETTINGS)]

    print_table(["", *SETTINGS], map(row_of, found["GRPO"][0]))
    if options.plot:
        curves = Curves(rows=2, columns=3)
        runs = {name: [results[name, seed]["metrics"] for seed in SEEDS] for name in SETTINGS}
        curves.add("Response length", "rollout/length", runs)
        curves.add("Tokens in an update", "train/tokens", runs)
        curves.add("Reward", "reward/mean", runs, points=24)
        curves.add("Gradient norm", "train/grad_norm", runs, points=24)
        curves.add("Seconds in an update", "time/train", runs)
        curves.add("Share for which the faster rank waits", "rank_gap", runs, points=24)
        curves.save(options.plot)


if __name__ == "__main__":
    main()
