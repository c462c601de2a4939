"""The model, the prompts and the config of the job that is soaked."""

import json
from pathlib import Path
from typing import Any

import yaml

from moe.scratch import write_random_model

_ROWS = 997
_TIED_EVERY = 7


def write_task(folder: Path, mode: str, seed: int, hang_seconds: float) -> None:
    folder.mkdir(parents=True)
    write_random_model(folder / "model", hidden_size=32, head_dim=8, moe_intermediate_size=16, num_hidden_layers=2)
    log = str(folder / "graded.jsonl")
    rows = [{"prompt": f"say {n}", "number": n, "tied": n % _TIED_EVERY == 3, "log": log} for n in range(_ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "job.yaml").write_text(yaml.safe_dump(_settings(folder, mode, seed, hang_seconds)))


def _settings(folder: Path, mode: str, seed: int, hang_seconds: float) -> dict[str, Any]:
    return {
        "model": {"path": str(folder / "model"), "dtype": "float32", "backend": "torch"},
        # In the file's order, the audit knows each prompt's row without asking the trainer.
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False},
        "launcher": {"name": "ray", "workers": 2, "max_restarts": 1000},
        "parallel": {"ep": 2, "timeout_seconds": 2 * hang_seconds},
        "algorithm": {"name": "c3po", "token_budget": 120, "updates_per_rollout": 1, "filter": "tied"},
        "optimizer": {"lr": 3e-4},
        "router": {"replay": "rollout"},
        "rollout": {
            "engine": "sglang",
            "engines": 2,
            "mode": mode,
            "max_staleness": 2,
            "prompts": 6 if mode == "partial" else 3,
            "group_size": 4,
            "max_new_tokens": 40,
            "stop_token_ids": list(range(0, 256, 10)),  # Uneven lengths leave responses unfinished at each step.
            "save": True,
            "max_restarts": 10,
            "hang_seconds": hang_seconds,
            "timeout_seconds": 15 * hang_seconds,
        },
        "reward": {
            "name": f"{Path(__file__).with_name('reward.py')}:logged_reward",
            "workers": 2,
            "timeout_seconds": hang_seconds / 2,
        },
        "trainer": {
            "output_dir": str(folder / "run"),
            "seed": seed,
            "steps": 10**6,
            "threads": 1,
            "save_every": 2,
            "keep_checkpoints": 10**6,  # The audit checks the engine's log-probs against their weights.
            "timeout_seconds": 5 * hang_seconds,
        },
    }
