"""Starts a run's engine and its policy. workers/servers.py starts SGLang's servers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from megatron_rl.config import Config
from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.hardware import Hardware, local_device, tune_allocator
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import open_sglang
from moe.pages import PAGE_TOKENS, pages_for
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.embedded.slots import SlotPlan, padded_rows
from rollout.engine import Engine

USUAL_PROMPT_TOKENS = 512
"""What memory is planned for where `data.max_prompt_tokens` is unset."""


@contextmanager
def policy_and_engine(
    run_spec: RunSpec, workers: WorkerGroup, folder: RunFolder, step: int
) -> Iterator[tuple[Policy, Engine]]:
    """The engine has no weights yet. `step` is the last step that the run has made."""
    if run_spec.config.rollout.engine != "sglang":
        yield Policy(run_spec, workers), embedded_engine(run_spec)
        return
    # Before the trainer: a server sizes its cache by the memory that is free when it starts.
    with closing(open_sglang(run_spec, workers, folder.logs, folder.weight_sync, step, for_training=True)) as engine:
        engine.sleep()
        yield Policy(run_spec, workers), engine


def embedded_engine(run_spec: RunSpec) -> EmbeddedEngine:
    """The embedded engine runs in the driver, which under Ray may have other hardware than the ranks."""
    device = local_device()
    config = run_spec.config
    model = run_spec.model
    if device.type == "cpu":
        tune_allocator()
    dtype = Hardware.of(device).dtype(config.model.dtype) if run_spec.dtype == torch.bfloat16 else run_spec.dtype
    bf16_matrices = config.rollout.quantization == "bf16"
    decoder = Decoder(model.architecture, device, dtype, run_spec.precision, bf16_matrices)
    return EmbeddedEngine(
        decoder,
        model.table,
        config.rollout.max_batch,
        rounded=run_spec.quantized,
        decoding=None if config.rollout.cuda_graphs else "batches",
        plan=slot_plan(config),
    )


def slot_plan(config: Config) -> SlotPlan:
    """What the embedded engine's CUDA graphs need when every response of a training step reaches its limit."""
    rollout = config.rollout
    responses = rollout.pool_size or rollout.prompts * rollout.group_size
    if rollout.mode == "async":
        responses *= 1 + rollout.max_staleness
    rows = min(rollout.max_batch, responses)
    # Only rows that start together with the same prefix share its pages.
    start_together = rollout.mode == "sync" and rows == responses and not config.environment.is_multi_turn
    prompts = rollout.prompts if start_together else rows
    prompt_pages = pages_for(config.data.max_prompt_tokens or USUAL_PROMPT_TOKENS)
    own_pages = pages_for(rollout.max_new_tokens)
    if not start_together:  # A response that goes on after a pause starts a new page.
        own_pages += 1
    spare_pages = 1
    pages = prompts * prompt_pages + rows * own_pages + spare_pages
    return SlotPlan(padded_rows(rows, rollout.max_batch), pages * PAGE_TOKENS)
