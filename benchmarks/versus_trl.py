"""Time whole training steps of megatron-rl and of TRL's GRPOTrainer, in one invocation.

    scripts/setup.sh bench && .venv/bin/python benchmarks/versus_trl.py --json results.json

Each trainer runs in a fresh process with the same threads, allocator settings, tokens and precision. A step is
generation, rewards, the update and, for megatron-rl, the weight sync. A short step of warm-up comes first. TRL counts
with the faster of the installed version and the latest, which is fetched into a temporary folder.

The GSM8K workloads need --gsm8k, which names train.jsonl as published by openai/grade-school-math.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import RANDOM_MOE, WORKLOADS, Job, our_config, read_rows, tied_prompts

from megatron_rl.batching.planning import SequenceLengths
from megatron_rl.config import Config
from megatron_rl.runtime.adapter import resolve_adapter
from megatron_rl.runtime.flops import Costs
from megatron_rl.runtime.hardware import Hardware, local_device
from megatron_rl.utils.cores import usable_cores
from moe.opening import open_model
from moe.scratch import write_random_model

ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(64 << 30),
    "MALLOC_TOP_PAD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
CLEARLY_SLOWER = 1.15
GSM8K_INSTRUCTION = "Think step by step, and end with the final number."  # As in configs/gsm8k.yaml.


class SideError(Exception):
    pass


def write_prompts(model: str, path: Path, count: int, tokens: int) -> None:
    """Random words of one token each, so that every prompt has the same length."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    words = [tokenizer.decode([token]) for token in range(min(5000, len(tokenizer)))]
    spaced = [word for word in words if word[0] == " " and word[1:].isalpha() and len(tokenizer.encode(word)) == 1]
    words = spaced or [word for word in words if word.isascii() and word.isalpha()]
    prompts = ["".join(random.Random(seed).choices(words, k=tokens)) for seed in range(count)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {tokens}
    write_rows(path, [{"prompt": prompt} for prompt in prompts])


def write_gsm8k_prompts(source: Path, path: Path, count: int) -> None:
    """The file's first problems, in its own order."""
    problems = read_rows(source)[:count]
    if len(problems) < count:
        sys.exit(f"{source} has {len(problems)} problems, and these steps need {count}.")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{problem['question']}\n\n{GSM8K_INSTRUCTION}"}],
            "answer": problem["answer"].rpartition("####")[2].strip().replace(",", ""),
        }
        for problem in problems
    ]
    write_rows(path, rows)


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Each row gets a number, by which both sides show that they took the same prompts in the same order."""
    path.write_text("".join(json.dumps(row | {"number": number}) + "\n" for number, row in enumerate(rows)))


def model_for(name: str, args: argparse.Namespace, folder: Path) -> str:
    if name == "moe":
        write_random_model(folder, getattr(torch, args.dtype), **RANDOM_MOE)
    elif args.random_weights:
        shape = AutoConfig.from_pretrained(args.model)
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
    return str(folder if folder.exists() else args.model)


def fetch_latest_trl(folder: Path) -> Path | None:
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), "trl"]
    if (result := subprocess.run(install, capture_output=True, text=True)).returncode:
        print(f"The latest TRL could not be fetched, so only the installed one runs:\n{result.stderr}", file=sys.stderr)
        return None
    return None if any(folder.glob(f"trl-{importlib.metadata.version('trl')}.dist-info")) else folder


def measure(job: Job, first_on_path: Path | None = None, python: Path | None = None) -> dict[str, Any]:
    print(f"Timing {job.side} on {job.workload} ...", file=sys.stderr, flush=True)
    environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(job.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [first_on_path, os.environ.get("PYTHONPATH")])))
    script = Path(__file__).with_name("workloads.py" if job.side == "ours" else "trl_side.py")
    command = [str(python or sys.executable), str(script), json.dumps(asdict(job))]
    if (child := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
        raise SideError(f"{job.side} failed:\n{child.stdout}{child.stderr}")
    return dict(json.loads(Path(job.folder, "result.json").read_text()))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few large products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(dtype)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def step_flops(job: Job, steps: list[list[dict[str, Any]]], is_ours: bool) -> float:
    """The mean FLOPs of steps with these responses. Ours computes a group's prompt once, and trains no tied group."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    prompts = [row["prompt"] for row in read_rows(Path(job.folder, "prompts.jsonl"))]
    if WORKLOADS[job.workload].is_gsm8k:
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    prompt_lengths = [len(tokenizer.encode(prompt)) for prompt in prompts]

    model = open_model(job.model)
    adapter = resolve_adapter(Config.model_validate(our_config(job, tokenizer.eos_token_id)), model)
    generation = Costs.of(model.architecture)  # An engine can merge the adapter into the weights.
    training = Costs.of(model.architecture, model.architecture.part_shapes() if adapter else (), adapter)

    def flops(responses: list[dict[str, Any]]) -> float:
        made = [SequenceLengths(each["prompt"], prompt_lengths[each["prompt"]], each["length"]) for each in responses]
        skipped = tied_prompts(responses) if is_ours else set()
        trained = [each for each in made if each.prompt not in skipped]
        training_flops = training.training(trained, share_prompts=is_ours) if trained else 0.0
        return generation.forward(made, share_prompts=is_ours) + training_flops

    return statistics.fmean(map(flops, steps))


def prepare_job(name: str, args: argparse.Namespace, folder: Path) -> Job:
    """Writes the workload's prompts and any random model into the folder."""
    workload = WORKLOADS[name]
    model = model_for(name, args, folder / "model")
    count = workload.prompts * (args.steps + 1)
    if workload.is_gsm8k:
        write_gsm8k_prompts(args.gsm8k, folder / "prompts.jsonl", count)
    else:
        write_prompts(model, folder / "prompts.jsonl", count, workload.prompt_tokens)
    on_gpu = torch.cuda.is_available()
    micro_batch = args.trl_micro_batch or (len(workload.lengths) if on_gpu else workload.trl_micro_batch)
    if args.trl_generation:
        generation = args.trl_generation
    elif args.vllm_python and workload.suits_vllm:
        generation = "vllm"
    else:
        generation = "dynamic" if on_gpu else workload.trl_generation
    return Job(name, "ours", model, str(folder), args.dtype, args.threads, args.steps, generation, micro_batch)


def measure_trl(job: Job, latest: Path | None, vllm_python: Path | None) -> list[dict[str, Any]]:
    """Times each version of TRL. One that is clearly slower than the one before it stops after a step."""
    versions: list[tuple[str, Path | None]] = [("TRL", None)]
    if latest:
        versions.insert(0 if WORKLOADS[job.workload].latest_trl_first else 1, ("the latest TRL", latest))
    python = vllm_python if job.trl_generation == "vllm" else None
    results: list[dict[str, Any]] = []
    for side, folder in versions:
        limit = min((CLEARLY_SLOWER * each["step_seconds"] for each in results), default=None)
        try:
            results.append(measure(replace(job, side=side, give_up_seconds=limit), folder, python))
        except SideError as error:
            if not folder:
                raise
            print(error, file=sys.stderr)
    return results


def describe(side: dict[str, Any], is_gsm8k: bool) -> str:
    label = f"TRL {side['version']}, {side['generation']}" if "version" in side else "megatron-rl"
    steps = ", ".join(f"{each:.2f}" for each in side["steps"])
    parts = [
        f"{label:22} {side['step_seconds']:7.2f} s a step ({steps})",
        f"FLOP floor {side['floor_seconds']:.2f} s",
        f"peak RSS {side['peak_host_gib']:.1f} GiB",
    ]
    if "peak_gpu_gib" in side:
        parts.append(f"on the GPU {side['peak_gpu_gib']:.1f} GiB")
    if is_gsm8k:
        parts.append(f"{statistics.fmean(side['tokens']):.0f} tokens a step")
        parts.append(f"{statistics.fmean(side['tied_share']):.0%} of groups tied")
    return ", ".join(parts)


def compare(name: str, args: argparse.Namespace, folder: Path, latest: Path | None, peak: float) -> dict[str, Any]:
    job = prepare_job(name, args, folder)
    ours = measure(job)
    rivals = measure_trl(job, latest, args.vllm_python)
    trl = min(rivals, key=lambda each: each["step_seconds"])
    for side in (ours, *rivals):
        side["floor_seconds"] = step_flops(job, side["responses"], is_ours=side is ours) / peak
        print(f"{name:14} {describe(side, WORKLOADS[name].is_gsm8k)}")
    print(f"{name:14} speed-up {(speedup := trl['step_seconds'] / ours['step_seconds']):.2f}x", flush=True)
    return {"speedup": speedup, "ours": ours, "trl": trl, "trl_versions": rivals}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K's training problems")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for all but moe")
    parser.add_argument("--random-weights", action="store_true", help="take only the model's config and tokenizer")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"])
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--trl-generation",
        "--trl-cache",
        choices=["static", "dynamic", "continuous", "vllm"],
        help="a static or a dynamic cache, continuous batching, or vLLM. Default: the fastest for the workload",
    )
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="default: likewise")
    parser.add_argument("--vllm-python", type=Path, help="the Python of an environment that has vLLM, TRL and peft")
    parser.add_argument("--installed-trl-only", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.gsm8k and not args.gsm8k.is_file():
        parser.error(f"--gsm8k: {args.gsm8k} is not a file")
    if args.trl_generation == "vllm" and not args.vllm_python:
        parser.error("--trl-generation vllm needs --vllm-python")
    if not args.gsm8k and (left_out := [name for name in args.workloads if WORKLOADS[name].is_gsm8k]):
        print(f"Leaving out {' and '.join(left_out)}, because --gsm8k FILE was not given.", file=sys.stderr)
        args.workloads = [name for name in args.workloads if name not in left_out]
    return args


def main() -> None:
    args = parse_arguments()
    device = local_device()
    if not importlib.util.find_spec("trl"):
        sys.exit("This needs TRL. Run: scripts/setup.sh bench")
    torch.set_num_threads(args.threads)
    args.dtype = str(dtype := Hardware.of(device).dtype(args.dtype)).removeprefix("torch.")
    machine = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": args.threads,
        "dtype": args.dtype,
        "peak_gflops": round((peak := peak_flops(device, dtype)) / 1e9),
        "versions": {package: importlib.metadata.version(package) for package in ("torch", "transformers")},
    }
    print(machine, flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        latest = None if args.installed_trl_only else fetch_latest_trl(Path(scratch, "latest"))
        for name in args.workloads:
            (folder := Path(scratch, name)).mkdir()
            results[name] = compare(name, args, folder, latest, peak) | machine
            if args.json:
                args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
