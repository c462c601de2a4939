"""The small MoE and the task of the experiments that need many runs: sort a string of letters.

The model learns to sort from demonstrations in which some letters are wrongly capitals. So it starts RL as pretrained
models do, with a skill that its samples often spoil, and a healthy run improves on that within seconds.
"""

import json
import random
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import megatron_rl
from moe.scratch import write_random_model

from .runs import ONE_THREAD, Result, Settings, run_jobs

_LETTERS = "abcdefghij"
_CAPITALS = 0.08
_SHAPE: Settings = {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_HELD_OUT_ONE_IN = 10
_HELD_OUT_PROMPTS = 1000
_RL_PROMPTS = 40_000
_SFT_BATCH = 32


@dataclass(frozen=True)
class Sorting:
    folder: Path
    shortest: int = 6
    longest: int = 16
    sft_steps: int = 300

    @property
    def model(self) -> Path:
        return self.folder / "start-model/hf"

    def prepare(self) -> float:
        """Write the data, and train the model that every run starts from. Returns its held-out accuracy."""
        [result] = run_jobs(self.folder, {("start", "model"): self._train_start}).values()
        return float(result["accuracy"])

    def settings(self, run: Path, seed: int) -> Settings:
        """Plain GRPO, with one update on 8 x 8 fresh responses in each step."""
        return ONE_THREAD | {
            "model.path": self.model,
            "model.dtype": "float32",
            "data.train": self.folder / "train.jsonl",
            "reward.name": f"{Path(__file__).with_name('exact.py')}:exact_match",
            "rollout.prompts": 8,
            "rollout.group_size": 8,
            "rollout.max_new_tokens": self.longest + 8,
            "optimizer.lr": 1e-4,
            "trainer.seed": seed,
            "trainer.output_dir": run,
        }

    def accuracy_of_model(self, model: Path) -> float:
        """The share of held-out strings that one sample at temperature 1 sorts, with unrounded weights."""
        return self._accuracy({"model.path": model, "evaluation.checkpoint": "none"})

    def accuracy_of_run(self, run: Path) -> float:
        """The same for a run's last checkpoint. A run that the guard has ended has no exported model."""
        return self._accuracy({"evaluation.checkpoint": max(run.glob("checkpoints/step_*"))})

    def _accuracy(self, weights: Settings) -> float:
        sampling = {"data.eval": self.folder / "test.jsonl", "evaluation.temperature": 1.0}
        with tempfile.TemporaryDirectory() as scratch:
            return megatron_rl.evaluate(self.settings(Path(scratch), seed=0) | sampling | weights)["eval/accuracy"]

    def write_prompts(self, file: Path, count: int, shortest: int, longest: int, held_out: bool = False) -> Path:
        strings = islice(_strings(random.Random(file.name), shortest, longest, held_out), count)
        return _write(file, ({"prompt": text, "answer": "".join(sorted(text))} for text in strings))

    def _train_start(self, run: Path) -> Result:
        self.write_prompts(self.folder / "train.jsonl", _RL_PROMPTS, self.shortest, self.longest)
        self.write_prompts(self.folder / "test.jsonl", _HELD_OUT_PROMPTS, self.shortest, self.longest, True)
        rng = random.Random(0)
        strings = islice(_strings(rng, self.shortest, self.longest, held_out=False), self.sft_steps * _SFT_BATCH)
        rows = ({"prompt": text, "response": _sloppily_sorted(text, rng)} for text in strings)
        if not (untrained := self.folder / "untrained").exists():
            write_random_model(untrained, **_SHAPE)
        schedule = {"lr": 2e-3, "warmup_updates": 20, "decay": "cosine", "final_share": 0.1}
        megatron_rl.train(
            {
                "model": {"path": untrained, "dtype": "float32"},
                "algorithm.name": "sft",
                "data.train": _write(self.folder / "demonstrations.jsonl", rows),
                "sft": {"epochs": 1, "batch_size": _SFT_BATCH},
                "router.balance_coef": 1e-2,
                "optimizer": schedule | {"weight_decay": 0.1, "betas": [0.9, 0.98]},
                "trainer": {"threads": 1, "output_dir": run},
            }
        )
        return {"accuracy": self.accuracy_of_model(self.model)}


def _strings(rng: random.Random, shortest: int, longest: int, held_out: bool) -> Iterator[str]:
    """Strings with the same answer are all held out, or none is."""
    while True:
        text = "".join(rng.choices(_LETTERS, k=rng.randint(shortest, longest)))
        if (zlib.crc32("".join(sorted(text)).encode()) % _HELD_OUT_ONE_IN == 0) == held_out:
            yield text


def _sloppily_sorted(text: str, rng: random.Random) -> str:
    return "".join(letter.upper() if rng.random() < _CAPITALS else letter for letter in sorted(text))


def _write(file: Path, rows: Iterable[dict[str, str]]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
