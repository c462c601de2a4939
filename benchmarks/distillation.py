"""Distils the MoE that quickstart-sums has trained into the dense model that it began from, on three seeds.

Usage: megatron-rl train quickstart-sums && python benchmarks/distillation.py runs/quickstart-sums [KEY=VALUE ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from megatron_rl.config import load_config
from megatron_rl.trainer.job import train

SEEDS = (1, 2, 3)
STUDENT = [
    "model.upcycle=null",
    "router.replay=none",
    "algorithm={name: distill, token_budget: null}",
    "rollout={prompts: 16, group_size: 1}",
    "trainer.steps=10",
]


def held_out_accuracies(run: Path) -> list[float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row["eval/accuracy"] for row in rows if "eval/accuracy" in row]


def main(teacher_run: Path, overrides: list[str]) -> None:
    teacher = held_out_accuracies(teacher_run)[-1]
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            own = [f"teacher.path={teacher_run / 'hf'}", f"trainer.seed={seed}", f"trainer.output_dir={folder}"]
            train(load_config("quickstart-sums", [*STUDENT, *own, *overrides]))
            before, *_, after = held_out_accuracies(Path(folder))
        closed = (after - before) / (teacher - before)
        print(json.dumps({"seed": seed, "teacher": teacher, "before": before, "after": after, "gap_closed": closed}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
