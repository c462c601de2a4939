"""Batched sampling in this process. Finished rows leave the batch, and waiting ones join it."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from moe.errors import EngineError
from moe.weights import Bucket, Checklist, StoredTensor
from rollout.embedded.decode_batch import DecodeBatch
from rollout.embedded.decoder import Decoder
from rollout.engine import NO_WEIGHTS, Engine, Generation, Meter, Replies, Usage
from rollout.types import Request, Sampling

# Each cohort has an attention call of its own, so one starts only if it adds this share to the rows.
_SMALLEST_COHORT = 0.25


class EmbeddedEngine(Engine):
    def __init__(self, decoder: Decoder, table: Mapping[str, StoredTensor], max_batch: int = 256) -> None:
        self._decoder = decoder
        self._table = table
        self._max_batch = max_batch
        self._loaded = False
        self._meter = Meter()

    @torch.no_grad()
    def load_weights(self, weights: Iterable[Bucket]) -> None:
        self._loaded = False
        checklist = Checklist(self._table)
        self._decoder.weights.begin()
        for bucket in weights:
            for name, tensor in bucket:
                for part, values in checklist.tick(name, tensor.shape).split(tensor).items():
                    self._decoder.weights.load(part, values)
        checklist.finish()
        self._loaded = True

    def start(self, sampling: Sampling) -> Generation:
        if not self._loaded:
            raise EngineError(NO_WEIGHTS)
        return _Generation(self._decoder, sampling, self._max_batch, self._meter)

    def usage(self) -> Usage:
        return self._meter.read()


class _Generation:
    def __init__(self, decoder: Decoder, sampling: Sampling, max_batch: int, meter: Meter) -> None:
        self._decoder = decoder
        self._sampling = sampling
        self._max_batch = max_batch
        self._meter = meter
        self._waiting: deque[Request] = deque()
        self._decode_batches: list[DecodeBatch] = []
        self._ended: Replies = []

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += requests

    def poll(self) -> Replies:
        self._work()
        ended = self._ended
        self._ended = []
        return ended

    @contextmanager
    def unattended(self) -> Iterator[None]:
        attended = threading.Event()

        def work() -> None:
            while (self._waiting or self._decode_batches) and not attended.is_set():
                self._work()

        with ThreadPoolExecutor(1, "embedded-engine") as thread:
            working = thread.submit(work)
            try:
                yield
            finally:
                attended.set()
        working.result()

    def pause(self) -> Replies:
        replies = self._ended + [reply for decode_batch in self._decode_batches for reply in decode_batch.unfinished()]
        self._waiting = deque()
        self._decode_batches = []
        self._ended = []
        return replies

    @torch.inference_mode()
    def _work(self) -> None:
        """Start a cohort, or give every running row one more token."""
        running = sum(map(len, self._decode_batches))
        joining = min(len(self._waiting), self._max_batch - running)
        self._meter.set(running + joining)
        try:
            if joining and joining >= _SMALLEST_COHORT * running:
                self._start_cohort([self._waiting.popleft() for _ in range(joining)])
            elif running:
                self._decode()
            self._decode_batches = [decode_batch for decode_batch in self._decode_batches if len(decode_batch)]
        finally:
            self._meter.set(0)

    def _start_cohort(self, requests: list[Request]) -> None:
        # Rows that continue share no prefix. Beside them, each new group would pad all of them to its size.
        for alike in ([r for r in requests if len(r.so_far)], [r for r in requests if not len(r.so_far)]):
            if alike:
                self._decode_batches.append(decode_batch := DecodeBatch(self._decoder, alike, self._sampling))
                self._ended += decode_batch.sample(decode_batch.prefill())

    def _decode(self) -> None:
        cohorts = self._decode_batches
        spans = [slice(*ends) for ends in pairwise(accumulate(map(len, cohorts), initial=0))]

        def attend(layer: int, *heads: Tensor) -> Tensor:
            pairs = zip(cohorts, spans, strict=True)
            return torch.cat(
                [decode_batch.cache.attend(layer, *(each[span] for each in heads)) for decode_batch, span in pairs]
            )

        tokens = torch.cat([decode_batch.last_tokens for decode_batch in cohorts])
        positions = torch.cat([decode_batch.cache.advance() for decode_batch in cohorts])
        hidden, routes = self._decoder.hidden_states(tokens, positions, attend, self._sampling.routes)
        logits = self._decoder.logits(hidden)
        for decode_batch, span in zip(cohorts, spans, strict=True):
            self._ended += decode_batch.sample(logits[span], None if routes is None else routes[span])
