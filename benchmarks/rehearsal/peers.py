"""Stand-ins for the values that come from a rank's router, its neighbours, its model's files and a teacher's server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from megatron_rl.actor.dispatcher import DirectDispatcher
from megatron_rl.batching.examples import Example
from megatron_rl.config.teacher import TeacherConfig
from moe.folder import ModelFolder
from moe.weights import Part
from rollout.engine import PollInterrupts

_ALL = slice(None)


def _even_split(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


@contextmanager
def evenly_loaded_experts() -> Iterator[None]:
    """Give the dispatcher even token counts, as if every rank routed as many tokens as this one."""
    copy_counts = MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize

    def copy_even_counts(dispatcher: Any, point: str, counts: Tensor) -> Tensor:
        counts = copy_counts(dispatcher, point, counts)
        if point != dispatcher.cuda_dtoh_point:
            return counts
        routed = dispatcher.num_out_tokens
        senders = dispatcher.ep_size * dispatcher.tp_size
        by_sender = _even_split(routed * dispatcher.tp_size, senders * len(counts)).reshape(senders, -1)
        if isinstance(dispatcher, DirectDispatcher):
            dispatcher.input_splits = dispatcher.output_splits = by_sender.T
        elif senders > 1:
            dispatcher.input_splits = dispatcher.output_splits = _even_split(routed, dispatcher.ep_size)
            dispatcher.output_splits_tp = np.full(dispatcher.tp_size, routed)
        if not dispatcher.config.moe_permute_fusion:
            dispatcher.num_global_tokens_per_local_expert = torch.from_numpy(by_sender)
        return torch.from_numpy(by_sender.sum(0))

    with mock.patch.object(MoEAlltoAllTokenDispatcher, "_maybe_dtoh_and_synchronize", copy_even_counts):
        yield


@contextmanager
def neighbours_sending(rows: int) -> Iterator[None]:
    """Make the neighbouring pipeline stages announce this many rows for each pack's hidden states."""
    exchange = P2PCommunicator._communicate_shapes

    def exchange_shapes(communicator: Any, *args: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        exchange(communicator, *args)
        shape = (rows, 1, communicator.config.hidden_size)  # A teacher has its own width.
        return shape, shape

    with mock.patch.object(P2PCommunicator, "_communicate_shapes", exchange_shapes):
        yield


class ShapeReader:
    """A `WeightReader` that needs no files."""

    def __init__(self, model: ModelFolder) -> None:
        self._shapes = model.architecture.part_shapes()

    def read(self, part: Part, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        shape = self._shapes[part]
        sizes = [len(range(size)[window]) for size, window in zip(shape, (rows, columns), strict=False)]
        return torch.empty((), dtype=torch.bfloat16).expand(sizes)


class AbsentTeacher:
    """A `ServedTeacher` that asks no server."""

    def __init__(self, config: TeacherConfig) -> None:
        pass

    def log_probs(self, examples: Sequence[Example], poll_interrupts: PollInterrupts) -> list[np.ndarray]:
        return [np.zeros(example.length, np.float32) for example in examples]
