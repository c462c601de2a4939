"""The workloads of versus_trl.py, and one trainer's time on one of them.

Both trainers really sample. Each response is made to end at its given length, by raising or barring the end token.
"""

import json
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from megatron_rl.runtime.hardware import peak_memory

WARM_UP_TOKENS = 2
RANDOM_MOE = {
    "vocab_size": 32000,
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "moe_intermediate_size": 416,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}


@dataclass(frozen=True)
class Workload:
    prompts: int
    group_size: int
    prompt_tokens: int
    lengths: list[int]
    """Of a step's responses, in order."""
    trl_micro_batch: int = 4
    trl_cache: str = "static"


def _log_normal(count: int, median: int, longest: int) -> list[int]:
    """Evenly spaced quantiles, for a sigma of 1."""
    factors = (math.exp(statistics.NormalDist().inv_cdf((n + 0.5) / count)) for n in range(count))
    return random.Random(0).sample([min(longest, round(median * factor)) for factor in factors], count)


WORKLOADS = {
    "shared_prompt": Workload(2, 16, 192, [32] * 32),
    "long_tail": Workload(4, 8, 32, _log_normal(32, median=48, longest=256)),
    "moe": Workload(4, 8, 64, [64] * 32, trl_micro_batch=8, trl_cache="dynamic"),
}


@dataclass(frozen=True)
class Job:
    workload: str
    side: str
    model: str
    folder: str
    dtype: str
    threads: int
    steps: int
    trl_cache: str
    trl_micro_batch: int
    give_up_seconds: float | None = None
    """A timed step that takes longer is the last."""
    profile: bool = False
    """Whether our side makes one more step, under the profiler. That step is not timed."""

    def lengths(self, step: int) -> list[int]:
        lengths = WORKLOADS[self.workload].lengths
        return lengths if step else [WARM_UP_TOKENS] * len(lengths)


def random_reward(response: str, row: dict[str, Any]) -> float:
    return random.random()


def end_on_time(logits: torch.Tensor, is_due: torch.Tensor, end_token: int) -> torch.Tensor:
    logits[:, end_token] = torch.where(is_due.to(logits.device), 1e4, -1e4)
    return logits


@contextmanager
def ending_on_time(job: Job, end_token: int) -> Iterator[None]:
    """Make the embedded engine end each response at its length, whether it decodes in batches or in slots."""
    from rollout.embedded import engine, slot_generation, slots
    from rollout.embedded.decode_batch import DecodeBatch
    from rollout.embedded.slot_row import SlotRow
    from rollout.embedded.static_step import StaticStep

    prompts = WORKLOADS[job.workload].prompts
    lengths_to_give = cache(lambda step: iter(job.lengths(step)))

    class TimedBatch(DecodeBatch):
        def sample(self, logits: torch.Tensor, routes: Any = None) -> Any:
            lengths = torch.tensor(job.lengths(self._requests[0].number // prompts))
            is_last = lengths[torch.from_numpy(self._running)] == self._step + 1
            return super().sample(end_on_time(logits, is_last, end_token), routes)

    class TimedRow(SlotRow):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.tokens_left = next(lengths_to_give(self.request.number // prompts))

    class TimedStep(StaticStep):
        def logits(self, hidden: torch.Tensor, inputs: Any) -> torch.Tensor:
            return end_on_time(super().logits(hidden, inputs), inputs.tokens_left == 1, end_token)

    with (
        mock.patch.object(engine, "DecodeBatch", TimedBatch),
        mock.patch.object(slot_generation, "SlotRow", TimedRow),
        mock.patch.object(slots, "StaticStep", TimedStep),
    ):
        yield


def time_ours(job: Job, end_token: int) -> dict[str, Any]:
    from megatron_rl.config import Config
    from megatron_rl.trainer.job import train

    workload = WORKLOADS[job.workload]
    folder = Path(job.folder)
    sizes = {"prompts": workload.prompts, "group_size": workload.group_size, "max_new_tokens": max(workload.lengths)}
    trainer: dict[str, Any] = {"steps": job.steps + 1, "output_dir": folder / "ours", "threads": job.threads}
    if job.profile:
        trainer |= {"steps": job.steps + 2, "profile_steps": [job.steps + 2]}
    config = {
        "model": {"path": job.model, "dtype": job.dtype},
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": False},
        "rollout": sizes | {"stop_token_ids": [end_token]},
        "reward": {"name": f"{Path(__file__).absolute()}:random_reward"},
        "trainer": trainer,
    }
    with ending_on_time(job, end_token):
        train(Config.model_validate(config))
    rows = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()][1 : job.steps + 1]
    assert {row["train/tokens"] for row in rows} == {sum(workload.lengths)}
    phases = {name: statistics.median(row[f"time/{name}"] for row in rows) for name in ("rollout", "train", "sync")}
    return {"steps": [row["time/step"] for row in rows], "phases": phases}


def time_trl(job: Job, end_token: int) -> dict[str, Any]:
    import trl
    from datasets import Dataset
    from transformers import LogitsProcessorList, TrainerCallback

    torch.set_num_threads(job.threads)
    workload = WORKLOADS[job.workload]
    on_gpu = torch.cuda.is_available()
    starts = []
    seconds = list[float]()

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def begin(*_: Any, **__: Any) -> None:
        starts.append(now())

    def end(_: Any, args: Any, state: Any, control: Any, **__: Any) -> None:
        seconds.append(now() - starts[-1])
        control.should_training_stop |= len(seconds) > 1 and min(seconds[1:]) > (job.give_up_seconds or 1e9)

    def ending(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        made = ids.shape[1] - workload.prompt_tokens
        return end_on_time(logits, torch.tensor(job.lengths(len(seconds))) == made + 1, end_token)

    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [*map(len, completion_ids)] == job.lengths(len(seconds))
        return [random.random() for _ in completion_ids]

    config = trl.GRPOConfig(
        output_dir=f"{job.folder}/trl",
        model_init_kwargs={"dtype": job.dtype, "attn_implementation": "sdpa"},
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=len(workload.lengths) // job.trl_micro_batch,
        num_generations=workload.group_size,
        max_completion_length=max(workload.lengths),
        cache_implementation=job.trl_cache,
        beta=0.0,
        router_aux_loss_coef=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=False,  # The weights have the type already, so autocast would only add casts.
        use_cpu=not on_gpu,
        max_steps=job.steps + 1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = type("Clock", (TrainerCallback,), {"on_step_begin": begin, "on_step_end": end})()
    prompts = Dataset.from_list(list(_rows(Path(job.folder) / "prompts.jsonl")))
    trainer = trl.GRPOTrainer(job.model, rewards, config, train_dataset=prompts, callbacks=[clock])
    trainer.model.generate = partial(trainer.model.generate, logits_processor=LogitsProcessorList([ending]))
    trainer.train()
    return {"steps": seconds[1:], "version": trl.__version__}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, path.read_text().splitlines())


def time_job(job: Job) -> dict[str, Any]:
    from transformers import AutoTokenizer

    result = (time_ours if job.side == "ours" else time_trl)(job, AutoTokenizer.from_pretrained(job.model).eos_token_id)
    result["step_seconds"] = statistics.median(result["steps"])
    result["peak_host_gib"] = peak_memory(torch.device("cpu")) / 2**30
    if torch.cuda.is_available():
        result["peak_gpu_gib"] = torch.cuda.max_memory_reserved() / 2**30
    return result


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    Path(job.folder, "result.json").write_text(json.dumps(time_job(job)))
