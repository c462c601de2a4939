"""Ring-lite's and RLPR's claims, tried on ring-lite-mini's model and task.

    python benchmarks/ring_lite_claims.py runs/claims --plot docs/ring-lite.png

Each run gets one thread. The same command resumes, and with all runs done it only reports.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.data.miniature import is_held_out, sum_row
from megatron_rl.utils.cores import usable_cores

SEEDS = (0, 1, 2)
STEPS = 80
PROMPTS = 16
EPOCHS = (8, 16, 24)
RLPR_EPOCH = 14
STEPS_PER_EPOCH = 30
DRIFT = (6, 5, 4, 3, 3, 4, 5, 6)
"""The digits in a sum, for each eighth of the run."""
BUDGET = 4480
"""Near the mean of GRPO's tokens in a step."""
GRPO = ["algorithm.name=grpo", "algorithm.token_budget=null", f"rollout.prompts={PROMPTS}"]
RLPR = [*GRPO, "reward.name=rlpr", "algorithm.normalizer=token", "algorithm.filter=std", "algorithm.kl_coef=0"]

type Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Experiments:
    folder: Path

    def run(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write_drift()
        with ThreadPoolExecutor(usable_cores()) as jobs:
            list(jobs.map(self._sft, SEEDS))
            list(jobs.map(lambda pair: self._rl(*pair), product(self._settings(), SEEDS)))

    def metrics(self, name: str) -> list[Rows]:
        files = (self.folder / f"{name}-{seed}/metrics.jsonl" for seed in SEEDS)
        return [[*map(json.loads, file.read_text().splitlines())] for file in files]

    def selection(self, seed: int) -> dict[str, Any]:
        return dict(json.loads((self.folder / f"sft-{seed}/stages/2-choose/selection.json").read_text()))

    def _settings(self) -> dict[str, tuple[int, list[str]]]:
        """Each RL run's starting epoch, and its config with overrides."""
        drifting = str(self.folder / "drifting.yaml")
        steady = ["ring-lite-mini", "stages=null", f"trainer.steps={STEPS}"]
        return {
            "grpo": (EPOCHS[1], [drifting, *GRPO]),
            "c3po": (EPOCHS[1], [drifting, f"algorithm.token_budget={BUDGET}"]),
            "rlpr": (RLPR_EPOCH, [*steady, *RLPR]),
            **{f"epoch{epoch}": (epoch, steady) for epoch in EPOCHS},
        }

    def _sft(self, seed: int) -> None:
        later = [f"stages.{name}=null" for name in ("math", "code-science", "general")]
        self._train(f"sft-{seed}", seed, "ring-lite-mini", *later, "stages.choose.evaluation.max_prompts=null")
        for epoch in {epoch for epoch, _ in self._settings().values()}:
            if not (model := self.folder / f"start-{epoch}-{seed}").exists():
                checkpoint = self.folder / f"sft-{seed}/stages/1-sft/checkpoints/step_{epoch * STEPS_PER_EPOCH:06}"
                _command("export", checkpoint, model)

    def _rl(self, name: str, seed: int) -> None:
        epoch, own = self._settings()[name]
        shared = ["trainer.eval_every=10", "trainer.save_every=0"]
        self._train(f"{name}-{seed}", seed, *own, f"model.path={self.folder / f'start-{epoch}-{seed}'}", *shared)

    def _train(self, name: str, seed: int, config: str, *overrides: str) -> None:
        alone = ["trainer.threads=1", "reward.workers=1", "data.eval=builtin:mini-math-held-out"]
        own = [f"trainer.seed={seed}", f"trainer.output_dir={self.folder / name}"]
        _command("train", config, *alone, *own, *overrides)
        print("Finished", name, flush=True)

    def _write_drift(self) -> None:
        """As stages, so that both algorithms meet the same lengths in the same steps, whatever they draw."""
        rng = random.Random(0)
        stages = []
        for number, size in enumerate(DRIFT):
            lists = ([rng.randint(1, 9) for _ in range(size)] for _ in range(400))
            rows = [json.dumps(sum_row("math", digits)) + "\n" for digits in lists if not is_held_out(digits)]
            (file := self.folder / f"drift-{number}.jsonl").write_text("".join(rows))
            carried = dict.fromkeys(("carry_optimizer", "carry_reference"), number > 0)
            stages.append({"data": {"train": str(file)}, "trainer": {"steps": STEPS // len(DRIFT)}, **carried})
        (self.folder / "drifting.yaml").write_text(json.dumps({"base": "ring-lite-mini", "stages": stages}))


def _command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "megatron_rl", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def column(rows: Rows, name: str) -> np.ndarray:
    if name == "throughput":
        return column(rows, "train/tokens") / column(rows, "time/train")
    return np.array([row[name] for row in rows if name in row])


def steps_of(rows: Rows, name: str) -> list[int]:
    return [row["step"] for row in rows if name.replace("throughput", "train/tokens") in row]


def report(experiments: Experiments) -> None:
    def line(label: str, name: str, metric: str, reduce: Callable[[np.ndarray], Any]) -> None:
        values = [reduce(column(rows, metric)) for rows in experiments.metrics(name)]
        print(f"{name:8} {label:34} {np.mean(values):9.3f}   by seed: {' '.join(f'{each:.3f}' for each in values)}")

    for name in ("grpo", "c3po"):
        for metric in ("train/tokens", "train/grad_norm", "throughput"):  # Without the first step, which warms up.
            line(f"{metric}, mean", name, metric, lambda values: values[1:].mean())
            line(f"{metric}, std / mean", name, metric, lambda values: values[1:].std() / values[1:].mean())
        line("reward, mean", name, "reward/mean", np.mean)
    for name in ("grpo", "c3po", *(f"epoch{epoch}" for epoch in EPOCHS), "rlpr"):
        line("entropy, first 5 steps", name, "train/entropy", lambda values: values[:5].mean())
        line("entropy, last 5 steps", name, "train/entropy", lambda values: values[-5:].mean())
        line("held-out accuracy, before", name, "eval/accuracy", lambda values: values[0])
        line("held-out accuracy, after", name, "eval/accuracy", lambda values: values[-1])
    for seed in SEEDS:
        print(f"seed {seed} chose", Path(experiments.selection(seed)["chosen"]).name)


def plot(experiments: Experiments, target: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 9), layout="constrained")
    panels = iter(figure.subplots(3, 4).flat)

    def curves(title: str, metric: str, names: Sequence[str]) -> None:
        panel = next(panels)
        for colour, name in enumerate(names):
            for seed, rows in enumerate(experiments.metrics(name)):
                label = None if seed else name.replace("epoch", "from epoch ") if "epoch" in name else name.upper()
                panel.plot(steps_of(rows, metric), column(rows, metric), f"C{colour}", lw=1, alpha=0.7, label=label)
        panel.set(title=title, xlabel="RL step")
        if len(names) > 1:
            panel.legend(fontsize="small", framealpha=0.5)

    budget = ("grpo", "c3po")
    starts = [f"epoch{epoch}" for epoch in EPOCHS]
    curves("Tokens in an update", "train/tokens", budget)
    curves("Gradient norm", "train/grad_norm", budget)
    curves("Trained tokens a second", "throughput", budget)
    curves("Reward", "reward/mean", budget)
    for title, field in (("Entropy after SFT", "entropy"), ("Held-out accuracy after SFT", "accuracy")):
        (panel := next(panels)).set(title=title, xlabel="SFT epoch")
        for candidates in (experiments.selection(seed)["candidates"] for seed in SEEDS):
            panel.plot(range(1, len(candidates) + 1), column(candidates, field), "C0", lw=1, alpha=0.7)
        if field == "entropy":
            panel.axhspan(0.3, 0.5, color="C2", alpha=0.15)
    curves("Entropy in RL", "train/entropy", starts)
    curves("Held-out accuracy in RL", "eval/accuracy", starts)
    curves("RLPR's reward", "reward/mean", ["rlpr"])
    curves("The reference's probability", "reward/parts/rlpr_probability", ["rlpr"])
    curves("Share with the right tags", "reward/parts/rlpr_format", ["rlpr"])
    curves("Held-out accuracy with RLPR", "eval/accuracy", ["rlpr"])
    figure.savefig(target, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    (runs := Experiments(options.folder.absolute())).run()
    report(runs)
    if options.plot:
        plot(runs, options.plot)
