"""A decode step that is a function of buffers on the device alone, so that a CUDA graph can replay it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe.attention import SlotCache
from moe.pages import PAGE_TOKENS, SPARE_PAGE, PageTable, places_of
from rollout.embedded.decoder import Decoder
from rollout.embedded.device_sampling import inverted, packed_bits, set_bits, truncated

BURST_STEPS = 16
"""The most steps between two looks of the host at the results."""
_NO_TOKEN = -1


class StepShape(NamedTuple):
    """All that decides which kernels a step launches. Each shape has a graph of its own."""

    rows: int
    candidates: int = 0
    """How many of the likeliest tokens are sorted for top-k and top-p."""
    masks: bool = False
    routes: bool = False


@dataclass
class Inputs[T: (Tensor, NDArray[Any])]:
    """What each row needs for a burst, as columns of two tables. So two copies bring all of it to the device."""

    integers: T
    reals: T
    most_stops: int

    def __post_init__(self) -> None:
        integers: T = self.integers
        reals: T = self.reals
        self.token: T = integers[:, 0]
        self.position: T = integers[:, 1]
        self.prompt_length: T = integers[:, 2]
        self.tokens_left: T = integers[:, 3]
        """It is 0 for a row that has ended or only pads the batch."""
        self.top_k: T = integers[:, 4]
        self.records_mask: T = integers[:, 5]
        self.step: T = integers[:, 6]
        self.stops: T = integers[:, 7 : 7 + self.most_stops]
        self.pages: T = integers[:, 7 + self.most_stops :]
        self.temperature: T = reals[:, 0]
        self.top_p: T = reals[:, 1]
        self.draws: T = reals[:, 2:]


class Outputs(NamedTuple):
    """What a burst made, on the host. Each array is `[rows, steps, ...]`."""

    is_made: NDArray[np.bool_]
    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    routes: NDArray[np.int32] | None
    mask_sizes: NDArray[np.int32]
    mask_ids: list[NDArray[np.int32]]
    """For each row, its sets end to end."""


class StaticStep:
    """The buffers of up to `rows` rows, each with up to `most_stops` stop tokens and `most_pages` pages."""

    def __init__(
        self, decoder: Decoder, caches: Sequence[SlotCache], rows: int, most_stops: int, most_pages: int
    ) -> None:
        self._decoder = decoder
        self._caches = caches
        self._most_stops = most_stops
        model = decoder.model
        zeros = partial(torch.zeros, rows, device=decoder.device)
        self._integers = zeros(7 + most_stops + most_pages, dtype=torch.int64)
        self._reals = zeros(2 + BURST_STEPS, dtype=torch.float64)
        self._routes_shape = (len(model.experts.layers), model.experts.top_k) if model.experts else (0, 0)
        self._records = zeros(BURST_STEPS, 4 + self._routes_shape[0] * self._routes_shape[1], dtype=torch.int32)
        self._masks = zeros(BURST_STEPS, 0, dtype=torch.uint8)

    def idle_inputs(self, shape: StepShape) -> Inputs[NDArray[Any]]:
        """Inputs on the host in which no row runs."""
        integers = np.zeros((shape.rows, self._integers.shape[1]), np.int64)
        inputs = Inputs(integers, np.zeros((shape.rows, self._reals.shape[1])), self._most_stops)
        inputs.stops[:] = _NO_TOKEN
        inputs.pages[:] = SPARE_PAGE
        return inputs

    def upload(self, shape: StepShape, inputs: Inputs[NDArray[Any]]) -> None:
        if shape.masks and not self._masks.numel():
            self._masks = self._masks.new_zeros(*self._masks.shape[:2], -(-self._decoder.model.vocab_size // 8))
        for target, values in ((self._integers, inputs.integers), (self._reals, inputs.reals)):
            target[: shape.rows].copy_(staged(values, target.device), non_blocking=True)

    def __call__(self, shape: StepShape) -> None:
        """Give each running row a token, record it, and make it the next step's input."""
        inputs = Inputs(self._integers[: shape.rows], self._reals[: shape.rows], self._most_stops)
        is_running = inputs.tokens_left > 0
        position = inputs.position * is_running
        places = places_of(position[:, None], inputs.pages, inputs.prompt_length)[:, 0]
        places = places.masked_fill(~is_running, SPARE_PAGE * PAGE_TOKENS)
        table = PageTable(inputs.pages, inputs.prompt_length.contiguous(), position + 1, places)
        hidden, routes = self._decoder.forward(
            inputs.token, position, lambda layer, *rows, **weights: self._caches[layer].decode(table, *rows, **weights)
        )
        tokens, logprobs, weights = _sample(self.logits(hidden, inputs), inputs, shape.candidates)

        step = inputs.step[:1]
        mask_bytes = torch.zeros_like(tokens)
        if shape.masks:
            mask = packed_bits((weights > 0) & (is_running & (inputs.records_mask > 0))[:, None])
            self._masks[: shape.rows].index_copy_(1, step, mask[:, None])
            mask_bytes = (mask > 0).sum(-1)
        record = torch.stack([is_running.long(), tokens, logprobs.view(torch.int32).long(), mask_bytes], 1)
        if shape.routes:
            record = torch.cat([record, *routes], 1)
        self._records[: shape.rows, :, : record.shape[1]].index_copy_(1, step, record.int()[:, None])

        goes_on = is_running & (inputs.stops != tokens[:, None]).all(-1)
        inputs.tokens_left.sub_(1).mul_(goes_on)
        inputs.token.copy_(tokens * goes_on)  # Idle rows all get one token, so they wake few experts.
        inputs.position.add_(1)
        inputs.step.add_(1)

    def logits(self, hidden: Tensor, inputs: Inputs[Tensor]) -> Tensor:
        """A subclass can steer the rows here, as the benchmarks do."""
        return self._decoder.logits(hidden)

    def download(self, shape: StepShape, rows: int, steps: int) -> Outputs:
        """Wait for the burst. That takes one blocking copy, and one more for sampling masks."""
        records = self._records[:rows, :steps, : None if shape.routes else 4].cpu().numpy()
        routes = records[..., 4:].reshape(rows, steps, *self._routes_shape) if shape.routes else None
        sizes = np.zeros((rows, steps), np.int32)
        mask_ids = []
        if shape.masks:
            bits = set_bits(self._masks[:rows, :steps], int(records[..., 3].sum()))
            tokens, ids = np.divmod(bits, 8 * self._masks.shape[-1])
            sizes.flat = np.bincount(tokens, minlength=sizes.size)
            mask_ids = np.split(ids.astype(np.int32), sizes.sum(1).cumsum()[:-1])
        return Outputs(records[..., 0] > 0, records[..., 1], records[..., 2].view(np.float32), routes, sizes, mask_ids)


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """The values in pinned memory, for a copy to a GPU. From pageable memory, the host would have to wait for it."""
    source = torch.from_numpy(values)
    return torch.empty(source.shape, dtype=source.dtype, pin_memory=device.type == "cuda").copy_(source)


def _sample(logits: Tensor, inputs: Inputs[Tensor], candidates: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token and its log-prob, and each id's weight in the draw."""
    is_greedy = inputs.temperature == 0
    logprobs = logits.div_(inputs.temperature.float().masked_fill(is_greedy, 1)[:, None]).log_softmax(-1)
    weights = logprobs.exp()
    if candidates:
        weights = truncated(weights, inputs.top_k, inputs.top_p.float(), candidates)
    drawn, total = inverted(weights, inputs.draws.gather(1, inputs.step[:, None])[:, 0])
    tokens = torch.where(is_greedy, logprobs.argmax(-1), drawn)
    chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
    return tokens, torch.where(inputs.records_mask > 0, chosen - total.log().float(), chosen), weights
