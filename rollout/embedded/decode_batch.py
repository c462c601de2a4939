"""Rows that started together, and so decode in step on one cache for each layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe.decode_rows import DecodeRows
from rollout.embedded.decoder import Decoder
from rollout.embedded.device_sampling import inverted, truncated
from rollout.embedded.prefill import distinct, prefill
from rollout.engine import NotFiniteError, Replies
from rollout.sampling_mask import SamplingMask
from rollout.types import Completion, Ids, Request, Routes, Sampling


class DecodeBatch:
    def __init__(self, decoder: Decoder, requests: Sequence[Request], sampling: Sampling) -> None:
        """The requests' own settings, if they have any, may differ only in `max_new_tokens`."""
        self._decoder = decoder
        self._requests = requests
        self._sampling = requests[0].sampling or sampling
        self._prefixes, self._prefix_of_row = distinct([request.prefix for request in requests])
        self._samplings = [request.sampling or sampling for request in requests]
        limits = np.array([each.max_new_tokens for each in self._samplings])
        self._tokens_left = limits - [len(request.so_far) for request in requests]
        steps = int(self._tokens_left.max())
        self._lengths = [len(prefix) for prefix in self._prefixes]
        self.rows = DecodeRows(self._lengths, self._prefix_of_row, steps, decoder.device)
        self.caches = [spec.attention.decode_cache(self.rows, decoder.dtype) for spec in decoder.model.layer_specs]
        # A token's draw follows from its place in the response, so a pause changes nothing.
        self._draws = np.stack([np.random.default_rng(r.seed).random(len(r.so_far) + steps)[-steps:] for r in requests])
        self._ids = np.zeros(self._draws.shape, np.int32)
        self._logprobs = np.zeros(self._draws.shape, np.float32)
        self._stops = np.array(list(self._sampling.stop_token_ids), np.int32)
        self._turns_so_far = [request.turn_so_far for request in requests]
        self._prefix_routes: list[Routes] = []
        self._own_routes: list[list[Routes]] = [[] for _ in requests]
        self._kept_ids: list[list[Ids]] = [[] for _ in requests]
        self._running = np.arange(len(requests))
        self._step = 0
        self.last_tokens = torch.empty(0)

    def __len__(self) -> int:
        return len(self._running)

    def prefill(self) -> Tensor:
        """Fill the prompt cache, and return each row's first logits."""
        last_states, self._prefix_routes = prefill(
            self._decoder,
            self._prefixes,
            self.rows,
            lambda layer, *inputs, **weights: self.caches[layer].prefill(*inputs, **weights),
            self._sampling.routes,
        )
        return self._decoder.logits(last_states)[self._prefix_of_row]

    def sample(self, logits: Tensor, routes: Routes | None = None) -> Replies:
        """Give each row a token, and return the rows that it ends. `routes` are those of the tokens just fed."""
        running = self._running
        step = self._step
        tokens, logprobs, weights = _sample(logits, self._sampling, torch.from_numpy(self._draws[running, step]))
        self._ids[running, step] = tokens.cpu().numpy()
        self._logprobs[running, step] = logprobs.cpu().numpy()
        if not logprobs.isfinite().all():
            raise NotFiniteError
        if routes is not None:
            for place, row in enumerate(running):
                self._own_routes[row].append(routes[place : place + 1])
        if weights is not None:
            for row, ids in zip(running, _kept_ids(weights), strict=True):
                self._kept_ids[row].append(ids)
        self._step = step + 1
        self.last_tokens = tokens
        ended = np.isin(self._ids[running, step], self._stops) | (self._tokens_left[running] == self._step)
        if strings := self._sampling.stop_strings:
            ended |= [strings.has_stopped(self._turns_so_far[row], self._ids[row, : self._step]) for row in running]
        if ended.all():
            self._running = running[:0]
        elif ended.any():
            kept = self._drop(ended.tolist())
            self._running = running[kept]
            self.last_tokens = tokens[kept]
        return [self._reply(row) for row in running[ended].tolist()]

    def unfinished(self) -> Replies:
        """What each running row has generated so far."""
        return [self._reply(row) for row in self._running.tolist()] if self._step else []

    def _drop(self, ended: list[bool]) -> list[int]:
        """Remove ended rows, filling the gaps from the end so that few rows move. Returns the old row numbers."""
        kept = list(range(ended.count(False)))
        gaps = [row for row in kept if ended[row]]
        movers = [row for row in range(len(kept), len(ended)) if not ended[row]]
        for gap, mover in zip(gaps, movers, strict=True):
            kept[gap] = mover
        self.rows.assign([self.rows.prompt_of_row[row] for row in kept])
        sources, targets = self.last_tokens.new_tensor([movers, gaps])
        for cache in self.caches:
            cache.move_rows(sources, targets)
        return kept

    def _reply(self, row: int) -> tuple[Request, Completion]:
        request = self._requests[row]
        ids = self._ids[row, : self._step].copy()
        routes = None
        if self._prefix_routes:
            prefix_routes = self._prefix_routes[self._prefix_of_row[row]][request.first_unrouted :]
            routes = np.concatenate([prefix_routes, *self._own_routes[row]])
        mask = None
        if sets := self._kept_ids[row]:
            mask = SamplingMask(np.fromiter(map(len, sets), np.int32), np.concatenate(sets))
        ending = self._samplings[row].ending(request, ids)
        return request, Completion(ids, self._logprobs[row, : self._step].copy(), ending, routes, sampling_mask=mask)


def _sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Invert each row's distribution at its draw: one random number a token, where `multinomial` needs a vocabulary.

    Returns the tokens and their log-probs. For a sampling mask, it also returns each id's weight in the draw.
    """
    if not sampling.temperature:
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        return tokens, logprobs, None
    weights = (logits if sampling.temperature == 1 else logits.div_(sampling.temperature)).softmax(-1)
    if sampling.truncates:
        candidates = min(sampling.top_k or logits.shape[-1], logits.shape[-1])
        top_k = logits.new_full((1,), candidates, dtype=torch.int64)
        weights = truncated(weights, top_k, logits.new_full((1,), sampling.top_p), candidates)
    tokens, total = inverted(weights, draws.to(logits.device))
    chosen = weights.gather(-1, tokens[:, None])[:, 0]
    if sampling.records_mask:
        return tokens, (chosen / total).log().float(), weights
    return tokens, chosen.log(), None


def _kept_ids(weights: Tensor) -> list[Ids]:
    """For each row, the ids that have any weight."""
    rows, ids = weights.nonzero().int().cpu().numpy().T
    # Copies, or the longest response would keep the whole batch's sets in memory.
    return [each.copy() for each in np.split(ids, rows.searchsorted(np.arange(1, len(weights))))]
