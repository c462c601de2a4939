"""Time whole training steps of megatron-rl and of TRL's GRPOTrainer, on one workload, in one invocation.

Each trainer runs in a fresh process with the same thread count and allocator settings. A step is generation, rewards,
the update and, for megatron-rl, the weight sync. The first step of each is warm-up and is dropped.

    scripts/setup.sh bench && .venv/bin/python benchmarks/versus_trl.py
"""

import argparse
import importlib.metadata
import json
import os
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PROMPTS, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 2, 16, 192, 32
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(64 << 30),
    "MALLOC_TOP_PAD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def random_reward(response: str, row: dict[str, Any]) -> float:
    return random.random()


def write_prompts(model: str, path: Path, count: int) -> None:
    """Random words of one token each, so that every prompt has exactly PROMPT_TOKENS."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    words = [tokenizer.decode([token]) for token in range(1000, 5000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha() and len(tokenizer.encode(word)) == 1]
    prompts = ["".join(random.Random(seed).choices(words, k=PROMPT_TOKENS)) for seed in range(count)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {PROMPT_TOKENS}
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def write_random_model(like: str, folder: Path) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(like), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)
    return str(folder)


def time_ours(args: argparse.Namespace) -> list[float]:
    from megatron_rl.config import Config
    from megatron_rl.training import train

    config = {
        "model": {"path": args.model, "dtype": args.dtype},
        "data": {"train": str(args.folder / "prompts.jsonl"), "chat_template": False},
        "rollout": {"prompts": PROMPTS, "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS, "stop_token_ids": []},
        "reward": {"name": f"{Path(__file__).absolute()}:random_reward"},
        "trainer": {"steps": args.steps + 1, "output_dir": args.folder / "ours", "threads": args.threads},
    }
    train(Config.model_validate(config))
    steps = [json.loads(line) for line in (args.folder / "ours/metrics.jsonl").read_text().splitlines()]
    assert {step["train/tokens"] for step in steps} == {PROMPTS * GROUP_SIZE * NEW_TOKENS}
    return [step["time/step"] for step in steps]


def time_trl(args: argparse.Namespace) -> list[float]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    torch.set_num_threads(args.threads)
    on_gpu, marks = torch.cuda.is_available(), []

    def mark(*_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == [NEW_TOKENS] * PROMPTS * GROUP_SIZE
        return [random.random() for _ in completion_ids]

    # TRL's fastest settings. On a GPU the whole batch fits in one pass.
    micro_batch = args.trl_micro_batch or (PROMPTS * GROUP_SIZE if on_gpu else 4)
    config = GRPOConfig(
        output_dir=str(args.folder / "trl"),
        model_init_kwargs={"dtype": args.dtype, "attn_implementation": "sdpa"},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        cache_implementation=args.trl_cache,
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=False,  # The weights are bf16 already, so autocast would only add casts.
        use_cpu=not on_gpu,
        max_steps=args.steps + 1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = type("Clock", (TrainerCallback,), {"on_step_begin": mark, "on_step_end": mark})()
    prompts = Dataset.from_list([json.loads(line) for line in (args.folder / "prompts.jsonl").read_text().splitlines()])
    GRPOTrainer(args.model, rewards, config, train_dataset=prompts, callbacks=[clock]).train()
    return [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)]


def measure_here(args: argparse.Namespace) -> None:
    seconds = {"ours": time_ours, "trl": time_trl}[args.side](args)[1:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    result = {"step_seconds": statistics.median(seconds), "steps": seconds, "peak_host_gib": peak}
    (args.folder / f"{args.side}.json").write_text(json.dumps(result))


def measure_in_child(side: str, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    print(f"Timing {side} ...", file=sys.stderr, flush=True)
    settled = [f"--{name}={getattr(args, name)}" for name in ("model", "dtype", "threads")]
    command = [sys.executable, __file__, *sys.argv[1:], *settled, f"--side={side}", f"--folder={folder}"]
    environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(args.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{side} failed:\n{child.stdout}{child.stderr}")
    return dict(json.loads((folder / f"{side}.json").read_text()))


def compare(args: argparse.Namespace) -> None:
    import torch

    from megatron_rl.cores import usable_cores
    from megatron_rl.hardware import Hardware, local_device

    device = local_device()
    args.threads = args.threads or usable_cores()
    args.dtype = str(Hardware.of(device).dtype(args.dtype)).removeprefix("torch.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.random_weights:
            args.model = write_random_model(args.model, folder / "model")
        write_prompts(args.model, folder / "prompts.jsonl", PROMPTS * (args.steps + 1))
        ours, trl = (measure_in_child(side, args, folder) for side in ("ours", "trl"))
    result = {
        "speedup": trl["step_seconds"] / ours["step_seconds"],
        "ours": ours,
        "trl": trl,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": args.threads,
        "dtype": args.dtype,
        "versions": {package: importlib.metadata.version(package) for package in ("torch", "transformers", "trl")},
    }
    print(f"{result['device']}, {args.threads} threads, {args.dtype}, {result['versions']}")
    for label, side in (("megatron-rl", ours), ("TRL", trl)):
        steps = ", ".join(f"{seconds:.2f}" for seconds in side["steps"])
        print(f"{label:12} {side['step_seconds']:7.3f} s a step ({steps}), peak RSS {side['peak_host_gib']:.1f} GiB")
    print(f"Speed-up: {result['speedup']:.2f}x")
    if args.json:
        args.json.write_text(json.dumps({"shared_prompt": result}, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="take only the model's config and tokenizer")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"])
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one of warm-up")
    parser.add_argument("--threads", type=int, help="default: all cores")
    parser.add_argument("--trl-cache", default="static", choices=["static", "dynamic"])
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="default: 4, or 32 on a GPU")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    (measure_here if args.side else compare)(args)


if __name__ == "__main__":
    main()
