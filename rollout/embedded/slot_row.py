"""The host's side of one response that decodes in a slot."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.embedded.static_step import Inputs, Outputs
from rollout.engine import NotFiniteError
from rollout.sampling_mask import SamplingMask, joined_sampling_masks
from rollout.types import NO_TOKENS, Completion, Ending, Ids, Request, Routes, Sampling


@dataclass(eq=False)
class Prompt:
    """A prefix but for its last token, which the first decode step feeds. The rows that join together share it."""

    ids: Ids
    pages: list[int] = field(default_factory=list)
    rows: int = 0
    routes: Routes | None = None


class SlotRow:
    def __init__(self, request: Request, sampling: Sampling, prompt: Prompt) -> None:
        self.request = request
        self.sampling = request.sampling or sampling
        self.prompt = prompt
        self.pages: list[int] = []
        self.made = 0
        self.tokens_left = self.sampling.max_new_tokens - len(request.so_far)
        self.ending: Ending = None
        self.records_mask = self.sampling.records_mask and self.sampling.temperature > 0
        self._stops = np.fromiter(self.sampling.stop_token_ids, np.int64)
        self._last_token = int(request.prefix[-1])
        self._turn = request.turn_so_far
        # A token's draw follows from its place in the response, so a pause changes nothing.
        self._generator = np.random.default_rng(request.seed)
        self._generator.random(len(request.so_far))
        self._ids = [NO_TOKENS.ids]
        self._logprobs = [NO_TOKENS.logprobs]
        self._routes: list[NDArray[Any]] = []
        self._masks: list[tuple[SamplingMask | None, int]] = []

    def write(self, inputs: Inputs[NDArray[Any]], slot: int, steps: int, vocabulary: int) -> None:
        """Fill in this row's inputs for a burst of `steps`."""
        sampling = self.sampling
        inputs.token[slot] = self._last_token
        inputs.position[slot] = len(self.prompt.ids) + self.made
        inputs.prompt_length[slot] = len(self.prompt.ids)
        inputs.tokens_left[slot] = self.tokens_left
        inputs.top_k[slot] = min(sampling.top_k or vocabulary, vocabulary)
        inputs.records_mask[slot] = self.records_mask
        inputs.stops[slot, : len(self._stops)] = self._stops
        pages = self.prompt.pages + self.pages
        inputs.pages[slot, : len(pages)] = pages
        inputs.temperature[slot] = sampling.temperature
        inputs.top_p[slot] = sampling.top_p
        inputs.draws[slot, :steps] = self._generator.random(steps)

    def read(self, outputs: Outputs, slot: int) -> None:
        """Take this row's tokens from a burst. The device knows no stop strings, so tokens after one are dropped."""
        ids = outputs.ids[slot, outputs.is_made[slot]]
        strings = self.sampling.stop_strings
        to_stop = strings.tokens_to_stop(self._turn, ids) if strings else None
        ids = ids[:to_stop]
        count = len(ids)
        logprobs = outputs.logprobs[slot, :count]
        if not np.isfinite(logprobs).all():
            raise NotFiniteError
        # Copies, or the longest response would keep every burst's whole outputs in memory.
        self._ids.append(ids)
        self._logprobs.append(logprobs.copy())
        if outputs.routes is not None and self.prompt.routes is not None:
            self._routes.append(outputs.routes[slot, :count].astype(self.prompt.routes.dtype))
        if self.records_mask:
            sizes = outputs.mask_sizes[slot, :count].copy()
            self._masks.append((SamplingMask(sizes, outputs.mask_ids[slot][: sizes.sum()].copy()), count))
        if strings:
            self._turn = np.append(self._turn, ids)
        self.made += count
        self.tokens_left -= count
        self._last_token = int(ids[-1])
        if to_stop or self._last_token in self.sampling.stop_token_ids:
            self.ending = "stop"
        elif not self.tokens_left:
            self.ending = "length"

    def reply(self) -> tuple[Request, Completion]:
        routes = None
        if self.prompt.routes is not None:
            routes = np.concatenate([self.prompt.routes, *self._routes])[self.request.first_unrouted :].copy()
        ids = np.concatenate(self._ids)
        mask = joined_sampling_masks(self._masks)
        return self.request, Completion(ids, np.concatenate(self._logprobs), self.ending, routes, sampling_mask=mask)
