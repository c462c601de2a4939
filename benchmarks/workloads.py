"""The workloads of versus_trl.py, and megatron-rl's time on one of them.

Both trainers really sample. Most workloads have random prompts and rewards, and make each response end at a given
length. The GSM8K workloads have real prompts and rewards, and leave the lengths to the model.

trl_side.py imports this file in environments that lack megatron-rl, so the functions that need it import it themselves.
"""

import json
import math
import random
import re
import resource
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

WARM_UP_TOKENS = 2
LORA_ALPHA = 32
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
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
    """The length of each random prompt. GSM8K's prompts have their own lengths."""
    lengths: list[int]
    """The lengths of a step's responses, in order. On GSM8K they are only limits."""
    is_gsm8k: bool = False
    learning_rate: float = 1e-6
    lora_rank: int | None = None
    """The rank of an adapter on every matrix of the attention and the MLP. Without it, the whole model trains."""
    trl_micro_batch: int = 4
    trl_generation: str = "dynamic"
    """These two are TRL's fastest settings on a CPU, without vLLM."""
    suits_vllm: bool = True
    """Whether TRL generates with vLLM where it has it."""
    latest_trl_first: bool = False
    """Whether the latest TRL is expected to be the faster. The version that runs second can be stopped early."""


def _log_normal(count: int, median: int, longest: int) -> list[int]:
    """Evenly spaced quantiles, for a sigma of 1."""
    factors = (math.exp(statistics.NormalDist().inv_cdf((n + 0.5) / count)) for n in range(count))
    return random.Random(0).sample([min(longest, round(median * factor)) for factor in factors], count)


GSM8K = Workload(4, 8, 0, [256] * 32, is_gsm8k=True, learning_rate=5e-6)
WORKLOADS = {
    "shared_prompt": Workload(2, 16, 192, [32] * 32),
    "long_tail": Workload(
        4, 8, 32, _log_normal(32, median=48, longest=256), trl_generation="continuous", latest_trl_first=True
    ),
    # On a CPU, vLLM 0.30 gives wrong log-probs once the weights of this model have been reloaded.
    "moe": Workload(4, 8, 64, [64] * 32, trl_micro_batch=8, suits_vllm=False),
    "gsm8k": GSM8K,
    "gsm8k_lora": replace(GSM8K, learning_rate=5e-5, lora_rank=16),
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
    trl_generation: str
    trl_micro_batch: int
    give_up_seconds: float | None = None
    """A timed step that takes longer is the last."""
    profile: bool = False
    """Whether our side makes one more step, under the profiler. That step is not timed."""

    def lengths(self, step: int) -> list[int]:
        lengths = WORKLOADS[self.workload].lengths
        return lengths if step else [WARM_UP_TOKENS] * len(lengths)

    def forces_lengths(self, step: int) -> bool:
        """Step 0 warms up, and is cut short on every workload."""
        return step == 0 or not WORKLOADS[self.workload].is_gsm8k


def reward(response: str, row: dict[str, Any]) -> float:
    """Both trainers' reward: whether the response's last number is the row's answer, or random if the row has none."""
    if "answer" not in row:
        return random.random()
    numbers = NUMBER.findall(response)
    return float(bool(numbers) and float(numbers[-1].replace(",", "")) == float(row["answer"]))


def describe_response(row: dict[str, Any], length: int, score: float) -> dict[str, Any]:
    """What each side records of a response, for the FLOP floor and the share of groups that tie."""
    return {"prompt": row["number"], "length": length, "reward": score}


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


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
            step = self._requests[0].number // prompts
            if job.forces_lengths(step):
                is_last = torch.tensor(job.lengths(step))[torch.from_numpy(self._running)] == self._step + 1
                logits = end_on_time(logits, is_last, end_token)
            return super().sample(logits, routes)

    class TimedRow(SlotRow):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.tokens_left = next(lengths_to_give(self.request.number // prompts))

    class TimedStep(StaticStep):
        def logits(self, hidden: torch.Tensor, inputs: Any) -> torch.Tensor:
            return end_on_time(super().logits(hidden, inputs), inputs.tokens_left == 1, end_token)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(engine, "DecodeBatch", TimedBatch))
        patches.enter_context(mock.patch.object(slot_generation, "SlotRow", TimedRow))
        # A captured step cannot change after the warm-up, so on GSM8K the rows' limits alone cut the warm-up short.
        if not WORKLOADS[job.workload].is_gsm8k:
            patches.enter_context(mock.patch.object(slots, "StaticStep", TimedStep))
        yield


def our_config(job: Job, end_token: int) -> dict[str, Any]:
    workload = WORKLOADS[job.workload]
    folder = Path(job.folder)
    model: dict[str, Any] = {"path": job.model, "dtype": job.dtype}
    if workload.lora_rank:
        model["lora"] = {"rank": workload.lora_rank, "alpha": LORA_ALPHA, "targets": ["attention", "mlp"]}
    sizes = {"prompts": workload.prompts, "group_size": workload.group_size, "max_new_tokens": max(workload.lengths)}
    trainer: dict[str, Any] = {"steps": job.steps + 1, "output_dir": folder / "ours", "threads": job.threads}
    if job.profile:
        trainer |= {"steps": job.steps + 2, "profile_steps": [job.steps + 2]}
    return {
        "model": model,
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": workload.is_gsm8k, "shuffle": False},
        "rollout": sizes | {"stop_token_ids": [end_token], "save": True},
        "reward": {"name": f"{Path(__file__).absolute()}:reward"},
        "optimizer": {"lr": workload.learning_rate},
        "trainer": trainer,
    }


def time_job(job: Job) -> dict[str, Any]:
    """Times megatron-rl, in this process."""
    from transformers import AutoTokenizer

    from megatron_rl.config import Config
    from megatron_rl.trainer.job import train

    end_token = AutoTokenizer.from_pretrained(job.model).eos_token_id
    with ending_on_time(job, end_token):
        train(Config.model_validate(our_config(job, end_token)))
    run = Path(job.folder, "ours")
    timed = slice(1, job.steps + 1)
    metrics = read_rows(run / "metrics.jsonl")[timed]
    responses = [
        [describe_response(each["row"], len(each["response_ids"]), each["reward"]) for each in read_rows(path)]
        for path in sorted((run / "rollouts").iterdir())[timed]
    ]
    assert [row["train/tokens"] for row in metrics] == [sum(each["length"] for each in step) for step in responses]
    phases = {name: [row[f"time/{name}"] for row in metrics] for name in ("rollout", "train", "sync")}
    return summarize(job, [row["time/step"] for row in metrics], phases, responses)


def summarize(
    job: Job, seconds: list[float], phases: dict[str, list[float]], responses: list[list[dict[str, Any]]]
) -> dict[str, Any]:
    """One side's result. Each list has an entry for each timed step."""
    workload = WORKLOADS[job.workload]
    for step, made in enumerate(responses, start=1):
        prompts = [step * workload.prompts + n // workload.group_size for n in range(len(workload.lengths))]
        assert [each["prompt"] for each in made] == prompts
        assert workload.is_gsm8k or [each["length"] for each in made] == workload.lengths
    # GSM8K's steps differ in their work, and a median would drop the costly one in which few groups tie.
    typical = statistics.fmean if workload.is_gsm8k else statistics.median
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {
        "steps": seconds,
        "step_seconds": typical(seconds),
        "phases": {name: typical(each) for name, each in phases.items()},
        "tokens": [sum(each["length"] for each in made) for made in responses],
        "tied_share": [len(tied_prompts(made)) / workload.prompts for made in responses],
        "responses": responses,
        "peak_host_gib": peak_bytes / 2**30,
    }
    if torch.cuda.is_available():
        result["peak_gpu_gib"] = torch.cuda.max_memory_reserved() / 2**30
    return result


def tied_prompts(responses: list[dict[str, Any]]) -> set[int]:
    """The prompts whose responses all have the same reward."""
    rewards: dict[int, set[float]] = {}
    for each in responses:
        rewards.setdefault(each["prompt"], set()).add(each["reward"])
    return {prompt for prompt, distinct in rewards.items() if len(distinct) == 1}


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    Path(job.folder, "result.json").write_text(json.dumps(time_job(job)))
