"""Checks that the trainer's state survives a kill, and the moves to host memory.

A GPU adds up gradients in no fixed order, so two runs soon sample different tokens and cannot be compared. Each run
here therefore saves its samples, and is compared with a plain run that trains on those same samples.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file

import megatron_rl
from megatron_rl import Config, Run
from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.run_spec import RunSpec

from .context import Context, expect
from .learning import expect_engine_to_match
from .task import PROMPTS_PER_STEP, SMALL_MOE, Task

STEPS = 6
SAVED_STEP = 3
SAVING_SAMPLES = {"trainer.steps": STEPS, "rollout.save": True}
# Its optimizer's state, of about 1 GiB, outweighs the activations and the libraries' workspaces.
LARGE_MOE = SMALL_MOE | {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 4}
MOMENT_BYTES = 8
"""AdamW's two moments, for one parameter."""
MASTER_WEIGHT_BYTES = 4


def resume(context: Context) -> None:
    task = Task(context)
    config = task.config("run", SAVING_SAMPLES | {"trainer.save_every": SAVED_STEP})
    code = _in_new_process(_train_until_killed, config)
    expect(code == -signal.SIGKILL, f"the run that was to be killed ended by itself, with exit code {code}")
    killed_after = Run(config.trainer.output_dir).metrics[-1]["step"]

    steps_made: list[int] = []
    run = megatron_rl.train(config, on_step=lambda row: steps_made.append(row["step"]))
    context.record(killed_after_step=killed_after, steps_after_resuming=steps_made)
    expect(
        steps_made == list(range(SAVED_STEP + 1, STEPS + 1)), f"it did not go on from step {SAVED_STEP}'s checkpoint"
    )
    recorded = [row["step"] for row in run.metrics]
    expect(recorded == list(range(1, STEPS + 1)), f"the metrics hold the steps {recorded}")
    drawn = run.metrics[-1]["prompts/drawn"]
    expect(drawn == STEPS * PROMPTS_PER_STEP, f"it drew {drawn} prompts, not {STEPS * PROMPTS_PER_STEP}")
    _expect_plain_result(context, task, run)


def trainer_offload(context: Context) -> None:
    task = Task(context)
    real_offload = Policy.offload
    allocated: list[tuple[int, int]] = []

    def measured_offload(policy: Policy, keep_weights: bool) -> None:
        before = torch.cuda.memory_allocated()
        real_offload(policy, keep_weights)
        allocated.append((before, torch.cuda.memory_allocated()))

    # rollout.offload acts only beside SGLang. Forcing it tests the trainer's half where SGLang is not installed.
    with mock.patch.object(RunSpec, "offload", True), mock.patch.object(Policy, "offload", measured_offload):
        run = task.train("run", SAVING_SAMPLES | {"optimizer.offload": False})
    context.record(offloads=len(allocated))
    expect(len(allocated) >= STEPS, f"the trainer offloaded {len(allocated)} times in {STEPS} steps")
    _expect_plain_result(context, task, run)
    if not task.hardware.on_gpu:
        context.leave_out("GPU memory", "there is no GPU")
        return
    # A step offloads twice: the optimizer before the weight sync, and the weights after it.
    freed = sum(before - after for before, after in allocated[-2:])
    context.record(bytes_left=[after for _, after in allocated[1::2]])
    expect_memory_saved(context, task, freed, MASTER_WEIGHT_BYTES + MOMENT_BYTES)


def optimizer_offload(context: Context) -> None:
    task = Task(context)
    _expect_plain_result(context, task, task.train("run", SAVING_SAMPLES | {"optimizer.offload": True}))
    if not task.hardware.on_gpu:
        context.leave_out("GPU memory", "there is no GPU")
        return
    large = Task(context, "large-model", LARGE_MOE)
    plain = peak_bytes(large, "large-plain", {"optimizer.offload": False})
    offloaded = peak_bytes(large, "large-offloaded", {"optimizer.offload": True})
    context.record(peak_bytes=plain, peak_bytes_offloaded=offloaded)
    # Half of the moments' size leaves room for the buffers through which the state travels.
    expect_memory_saved(context, large, plain - offloaded, MOMENT_BYTES / 2)


def peak_bytes(task: Task, name: str, changes: dict[str, Any]) -> int:
    """The peak memory of a run's second step. A new process holds nothing from earlier runs."""
    config = task.config(name, changes | {"trainer.steps": 2, "trainer.save_every": 0})
    code = _in_new_process(megatron_rl.train, config)
    expect(code == 0, f"the run {name} ended with exit code {code}")
    return round(Run(config.trainer.output_dir).metrics[-1]["perf/peak_memory_gib"] * 2**30)


def expect_memory_saved(context: Context, task: Task, saved: int, least_per_parameter: float) -> None:
    per_parameter = saved / _weights(task.model).numel()
    context.record(bytes_saved_per_parameter=per_parameter)
    expect(
        per_parameter >= least_per_parameter,
        f"it saved {per_parameter:.1f} bytes of GPU memory for each parameter, under {least_per_parameter:g}",
    )


def _expect_plain_result(context: Context, task: Task, run: Run) -> None:
    expect_engine_to_match(context, task, run.metrics)
    replay = {"rollout.engine": "replay", "rollout.replay_path": str(run.folder / "rollouts")}
    plain = task.train("plain", replay | {"trainer.steps": STEPS, "optimizer.offload": False})
    expected = _weights(plain.folder / "hf")
    update = (expected - _weights(task.model)).norm().item()
    expect(update > 0, "training did not change the weights")
    difference = (_weights(run.folder / "hf") - expected).norm().item() / update
    context.record(update_difference=difference)
    limit = 0.15 if task.in_bf16 else 0.02
    expect(
        difference <= limit,
        f"its weights differ from a plain run's by {difference:.1%} of what training changed, over {limit:.0%}",
    )


def _weights(model: Path) -> torch.Tensor:
    """All of a model's weights, as one vector."""
    tensors = {name: tensor for file in model.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


def _in_new_process(work: Callable[[Config], object], config: Config) -> int | None:
    """Returns the exit code."""
    process = multiprocessing.get_context("spawn").Process(target=work, args=(config,))
    process.start()
    process.join()
    return process.exitcode


def _train_until_killed(config: Config) -> None:
    def kill_after_checkpoint(row: Mapping[str, Any]) -> None:
        # A step after the checkpoint is then lost, and must be made again.
        if row["step"] > SAVED_STEP and any((config.trainer.output_dir / "checkpoints").glob("step_*")):
            os.kill(os.getpid(), signal.SIGKILL)

    megatron_rl.train(config, on_step=kill_after_checkpoint)
