"""Runs the embedded engine on fake CUDA tensors, and counts what the host does for a decoded token."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

from megatron_rl.runtime.devices import Device
from moe.folder import ModelFolder
from moe.precision import Precision
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.embedded.static_step import BURST_STEPS
from rollout.types import Request, Sampling

from .dispatch import fake_gpu_tensors
from .fake_cuda import pretend_cuda
from .fake_graphs import pretend_graphs
from .fake_tensors import GPU
from .meter import METER


@dataclass(frozen=True, kw_only=True)
class Load:
    """One rollout. No response stops early."""

    prompts: int = 8
    group_size: int = 8
    prompt_tokens: int = 32
    new_tokens: int = 3 * BURST_STEPS
    top_p: float = 1.0
    top_k: int | None = None
    cuda_graphs: bool = True
    dtype: str = "bfloat16"


@contextmanager
def fake_gpu(device: Device) -> Iterator[None]:
    pretend_cuda(device)
    pretend_graphs()
    # In inference mode, composite operators would reach the meter whole, with their kernels and copies unseen.
    with mock.patch.object(torch._C, "_InferenceMode", lambda _: torch.no_grad()), fake_gpu_tensors(_no_collective):
        yield


def rehearse_decoding(model: ModelFolder, device: Device, load: Load) -> dict[str, Any]:
    """The counts of a rollout that follows another rollout and a weight sync, as all but a run's first do."""
    with fake_gpu(device):
        gc.collect()
        METER.peak.clear()
        others_bytes = METER.live["gpu"]
        dtype = getattr(torch, load.dtype)
        decoder = Decoder(model.architecture, GPU, dtype, Precision())
        rows = load.prompts * load.group_size
        engine = EmbeddedEngine(decoder, model.table, rows, decoding=None if load.cuda_graphs else "batches")
        for _ in range(2):
            weights = ((name, torch.empty(each.shape, dtype=dtype, device=GPU)) for name, each in model.table.items())
            engine.load_weights([each] for each in weights)
            at_start = METER.work.copy()
            counts = _rollout(engine, load)
            if engine.decoding == "batches":  # It keeps nothing from one rollout to the next.
                break
        return counts | {
            "decoding": engine.decoding,
            "captures": (METER.work - at_start)["captures"],
            "kept_bytes": METER.live["gpu"] - others_bytes + METER.peak["graphs"],
            "graph_bytes": METER.peak["graphs"],
        }


def _rollout(engine: EmbeddedEngine, load: Load) -> dict[str, Any]:
    """The first poll has the prefill, so a token's counts come from the polls after it."""
    sampling = Sampling(load.new_tokens, 1.0, frozenset({0}), load.top_p, load.top_k, routes=True, for_training=True)
    generation = engine.start(sampling)
    prompts = [np.full(load.prompt_tokens, number, np.int32) for number in range(load.prompts)]
    generation.add([Request(prompt, seed) for prompt in prompts for seed in range(load.group_size)])
    at_start = METER.work.copy()
    generation.poll()
    after_prefill = METER.work.copy()
    tokens = load.new_tokens - (1 if engine.decoding == "batches" else BURST_STEPS)
    while not (replies := generation.poll()):
        pass
    assert {len(completion.ids) for _, completion in replies} == {load.new_tokens}
    generation.pause()
    return {
        "a_token": _per_token(METER.work - after_prefill, tokens),
        "a_token_with_prefill": _per_token(METER.work - at_start, load.new_tokens),
    }


def _per_token(work: Counter[str], tokens: int) -> dict[str, float]:
    names = {"graphs": "replays", "other_launches": "operations", "blocking_copies": "host_syncs"}
    return {name: work[key] / tokens for name, key in names.items()}


def _no_collective(*_: Any) -> None:
    raise AssertionError("the embedded engine makes no collective")
