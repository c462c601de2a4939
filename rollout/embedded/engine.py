"""Batched sampling in this process. Finished rows leave the batch, and waiting ones join it."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from more_itertools import map_reduce
from torch import Tensor

from moe.errors import EngineError
from moe.fp8 import dequantize, quantize
from moe.weights import StoredTensor, WeightStreamCheck
from rollout.embedded.decode_batch import DecodeBatch
from rollout.embedded.decoder import Decoder
from rollout.engine import NO_WEIGHTS, Engine, Generation, Meter, Replies, Usage
from rollout.types import Request, Sampling
from rollout.weight_source import WeightSource, changes_of

# Each decode batch has an attention call of its own, so one starts only if it adds this fraction to the rows.
_SMALLEST_BATCH = 0.25


class EmbeddedEngine(Engine):
    def __init__(
        self, decoder: Decoder, table: Mapping[str, StoredTensor], max_batch: int = 256, rounded: Collection[str] = ()
    ) -> None:
        """The tensors named in `rounded` pass through FP8 as they load, and so get an FP8 server's values."""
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
        return _Generation(self._decoder, sampling, self._max_batch, self._meter)

    def usage(self) -> Usage:
        return self._meter.read()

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
