"""Batched sampling in this process. Finished rows leave the batch, and waiting ones join it."""

import logging
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

import torch
from more_itertools import map_reduce
from torch import Tensor

from moe.errors import EngineError
from moe.fp8 import dequantize, quantize
from moe.paged_cache import KernelError
from moe.weights import StoredTensor, WeightStreamCheck
from rollout.embedded.decode_batch import DecodeBatch
from rollout.embedded.decoder import Decoder
from rollout.embedded.graphs import CudaGraphs, capture_obstacle
from rollout.embedded.slot_generation import SlotGeneration
from rollout.embedded.slots import SlotPlan, Slots
from rollout.embedded.static_step import StepShape
from rollout.engine import NO_WEIGHTS, Engine, Generation, Meter, Replies, Usage
from rollout.types import Request, Sampling
from rollout.weight_source import WeightSource, changes_of

type Decoding = Literal["batches", "slots", "graphs"]
"""In batches whose shapes follow their rows, or in slots of a fixed shape, either eagerly or as CUDA graphs."""

_log = logging.getLogger(__name__)
# Each decode batch has an attention call of its own, so one starts only if it adds this fraction to the rows.
_SMALLEST_BATCH = 0.25


class EmbeddedEngine(Engine):
    def __init__(
        self,
        decoder: Decoder,
        table: Mapping[str, StoredTensor],
        max_batch: int = 256,
        rounded: Collection[str] = (),
        decoding: Decoding | None = None,
        plan: SlotPlan | None = None,
    ) -> None:
        """The tensors named in `rounded` pass through FP8 as they load, and so get an FP8 server's values.

        By default a GPU decodes with graphs and a CPU in batches. A cache for slots stays between generations, unless
        it has grown past the `plan`.
        """
        self._wanted_decoding = decoding or ("graphs" if decoder.device.type == "cuda" else "batches")
        self._plan = plan
        self._idle_slots: Slots | None = None
        self._rounded = rounded
        self._decoder = decoder
        self._table = table
        self._max_batch = max_batch
        self._loaded = False
        self._frozen_version: str | None = None
        self._meter = Meter()

    def load_weights(self, weights: WeightSource) -> int:
        changes = changes_of(weights)
        was_loaded = self._loaded
        self._loaded = False
        if was_loaded and changes and changes.frozen_version == self._frozen_version:
            size = self._load(changes.weights, {name: self._table[name] for name in changes.names})
        else:
            size = self._load(weights, self._table)
        self._frozen_version = changes.frozen_version if changes else None
        self._loaded = True
        return size

    def start(self, sampling: Sampling) -> Generation:
        if not self._loaded:
            raise EngineError(NO_WEIGHTS)
        if self.decoding == "batches":
            return _Generation(self._decoder, sampling, self._max_batch, self._meter)
        if self._idle_slots:
            with torch.inference_mode():
                self._idle_slots.capture_missed()
        return SlotGeneration(self._borrow_slots, sampling, self._max_batch, self._meter)

    def usage(self) -> Usage:
        return self._meter.read()

    @cached_property
    def decoding(self) -> Decoding:
        """The one in use. Finding it out takes the weights."""
        if self._wanted_decoding != "graphs":
            return self._wanted_decoding
        if obstacle := capture_obstacle(self._decoder) or self._kernel_obstacle():
            _log.warning("The embedded engine decodes without CUDA graphs, which is slower: %s.", obstacle)
            return "batches"
        return "graphs"

    @torch.inference_mode()
    def _kernel_obstacle(self) -> str | None:
        try:
            Slots(self._decoder, None, None).run_idle(StepShape(rows=1), may_capture=False)
        except KernelError as error:
            return str(error)
        return None

    @contextmanager
    def _borrow_slots(self) -> Iterator[Slots]:
        """A second generation at the same time gets slots of its own."""
        slots = self._idle_slots
        self._idle_slots = None
        if slots is None:
            slots = Slots(self._decoder, CudaGraphs() if self.decoding == "graphs" else None, self._plan)
        yield slots
        # What a long evaluation has added would be in the trainer's way.
        if not slots.exceeds_plan:
            slots.free_all_pages()
            self._idle_slots = slots

    @torch.no_grad()
    def _load(self, weights: WeightSource, table: Mapping[str, StoredTensor]) -> int:
        stream_check = WeightStreamCheck(table)
        self._decoder.begin_sync(part for stored in table.values() for part in stored.parts)
        size = 0
        for bucket in weights:
            for name, tensor in bucket:
                stored = stream_check.receive(name, tensor.shape)
                loaded = dequantize(*quantize(tensor), tensor.dtype) if name in self._rounded else tensor
                for part, values in stored.split(loaded).items():
                    self._decoder.load(part, values)
                size += tensor.nbytes
        stream_check.finish()
        return size


@dataclass
class _Generation:
    """The requests of one `start`: those that wait, and the decode batches of those that run."""

    decoder: Decoder
    sampling: Sampling
    max_batch: int
    meter: Meter

    def __post_init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._batches: list[DecodeBatch] = []
        self._ended: Replies = []

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += requests

    def poll(self, unattended: bool = False) -> Replies:
        self._work()
        ended = self._ended
        self._ended = []
        return ended

    def unfinished(self) -> Replies:
        return [reply for batch in self._batches for reply in batch.unfinished()]

    def pause(self) -> Replies:
        replies = self._ended + self.unfinished()
        self._waiting = deque()
        self._batches = []
        self._ended = []
        return replies

    @torch.inference_mode()
    def _work(self) -> None:
        """Start a decode batch, or give every running row one more token."""
        running = sum(map(len, self._batches))
        joining = min(len(self._waiting), self.max_batch - running)
        self.meter.set(running + joining)
        try:
            if joining and joining >= _SMALLEST_BATCH * running:
                self._start_batches([self._waiting.popleft() for _ in range(joining)])
            elif running:
                self._decode()
            self._batches = [batch for batch in self._batches if len(batch)]
        finally:
            self.meter.set(0)

    def _start_batches(self, requests: list[Request]) -> None:
        def kind(request: Request) -> tuple[bool, Sampling]:
            # Rows that continue share no prefix. Beside them, each new group would pad all of them to its size.
            return not len(request.so_far), replace(request.sampling or self.sampling, max_new_tokens=0)

        for _, alike in sorted(map_reduce(requests, kind).items(), key=lambda pair: pair[0][0]):
            batch = DecodeBatch(self.decoder, alike, self.sampling)
            self._batches.append(batch)
            self._ended += batch.sample(batch.prefill())

    def _decode(self) -> None:
        batches = self._batches
        spans = [slice(*ends) for ends in pairwise(accumulate(map(len, batches), initial=0))]

        def attend(layer: int, *inputs: Tensor, **weights: Tensor) -> Tensor:
            if len(batches) == 1:
                return batches[0].caches[layer].decode(*inputs, **weights)
            outputs = [
                batch.caches[layer].decode(*(each[span] for each in inputs), **weights)
                for batch, span in zip(batches, spans, strict=True)
            ]
            return torch.cat(outputs)

        tokens = torch.cat([batch.last_tokens for batch in batches])
        positions = torch.cat([batch.rows.advance() for batch in batches])
        hidden, routes = self.decoder.hidden_states(tokens, positions, attend, self.sampling.routes)
        logits = self.decoder.logits(hidden)
        for batch, span in zip(batches, spans, strict=True):
            self._ended += batch.sample(logits[span], None if routes is None else routes[span])
