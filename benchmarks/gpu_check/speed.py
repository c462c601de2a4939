"""The benchmark's MoE workload, and a profile of one more step of it."""

import json
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from versus_trl import SideError, measure, write_prompts
from workloads import RANDOM_MOE, WORKLOADS, Job

from megatron_rl.runtime.hardware import Hardware, local_device
from megatron_rl.utils.cores import usable_cores
from moe.scratch import write_random_model

from .context import Context, expect

TOP_COUNT = 15


def benchmark(context: Context, shape: dict[str, Any] = RANDOM_MOE, steps: int = 3) -> None:
    hardware = Hardware.of(local_device())
    workload = WORKLOADS["moe"]
    dtype = hardware.dtype("auto")
    model = context.folder / "model"
    write_random_model(model, dtype, **shape)
    # One step warms up, and one is profiled.
    write_prompts(str(model), context.folder / "prompts.jsonl", workload.prompts * (steps + 2), workload.prompt_tokens)
    job = Job(
        workload="moe",
        side="ours",
        model=str(model),
        folder=str(context.folder),
        dtype=str(dtype).removeprefix("torch."),
        threads=usable_cores(),
        steps=steps,
        trl_generation=workload.trl_generation,
        trl_micro_batch=len(workload.lengths) if hardware.on_gpu else workload.trl_micro_batch,
    )
    ours = measure(replace(job, profile=True))
    context.record(dtype=job.dtype, ours=ours, tokens_per_second=sum(workload.lengths) / ours["step_seconds"])

    [trace] = (context.folder / "ours/profiles").iterdir()
    profile = summarize_trace(trace)
    context.record(profile=profile)
    expect(profile["operators"]["calls"] > 0, "the profile holds no operator")
    expect(profile["kernels"]["calls"] > 0 or not hardware.on_gpu, "the profile holds no GPU kernel")

    if not find_spec("trl"):
        context.leave_out("TRL", "not installed")
        return
    try:
        trl = measure(replace(job, side="TRL"))
    except SideError as error:  # That is no fault of this project's.
        print(error)
        context.leave_out("TRL", f"it failed: {str(error).strip().splitlines()[-1]}")
        return
    context.record(trl=trl, speedup=trl["step_seconds"] / ours["step_seconds"])


def summarize_trace(path: Path) -> dict[str, Any]:
    """The operators that took the most host time, and the kernels that took the most GPU time."""
    events = json.loads(path.read_text(errors="replace"))["traceEvents"]
    return {
        "operators": _busiest([event for event in events if event.get("cat") == "cpu_op"]),
        "kernels": _busiest([event for event in events if event.get("cat") == "kernel"]),
    }


def _busiest(events: list[dict[str, Any]]) -> dict[str, Any]:
    """An operator's time leaves out that of the operators which it calls."""
    calls = Counter(event["name"] for event in events)
    microseconds = dict.fromkeys(calls, 0.0)
    callers_by_thread: dict[object, list[dict[str, Any]]] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        callers = callers_by_thread.setdefault(event["tid"], [])
        # By the event's middle, because rounding can move either of its ends past its neighbour's.
        while callers and callers[-1]["ts"] + callers[-1]["dur"] < event["ts"] + event["dur"] / 2:
            callers.pop()
        if callers and event["cat"] == "cpu_op":
            microseconds[callers[-1]["name"]] -= event["dur"]
        microseconds[event["name"]] += event["dur"]
        callers.append(event)
    names = sorted(microseconds, key=lambda name: -microseconds[name])[:TOP_COUNT]
    return {
        "calls": len(events),
        "milliseconds": round(sum(microseconds.values()) / 1000, 3),
        "top": [
            {"name": name[:200], "calls": calls[name], "milliseconds": round(microseconds[name] / 1000, 3)}
            for name in names
        ],
    }
