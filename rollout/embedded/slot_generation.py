"""Sampling in bursts of steps that have a fixed shape. Between two bursts, waiting requests take the free slots."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from moe.decode_rows import DecodeRows
from moe.pages import PAGE_TOKENS, Joining, pages_for
from moe.routing import route_dtype
from rollout.embedded.prefill import distinct, prefill
from rollout.embedded.slot_row import Prompt, SlotRow
from rollout.embedded.slots import Slots, padded_rows, power_of_two
from rollout.embedded.static_step import BURST_STEPS, StepShape, staged
from rollout.engine import Meter, Replies
from rollout.types import Request, Sampling

# A prefill launches all its operations from Python, so a queue waits until this fraction of the slots is free.
_SMALLEST_ADMISSION = 1 / 16


@dataclass
class SlotGeneration:
    """The requests of one `start`. The n-th running row has the n-th slot."""

    borrow_slots: Callable[[], AbstractContextManager[Slots]]
    sampling: Sampling
    max_batch: int
    meter: Meter

    def __post_init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._rows: list[SlotRow] = []
        self._borrowed = ExitStack()
        self._slots: Slots | None = None

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += requests

    @torch.inference_mode()
    def poll(self, unattended: bool = False) -> Replies:
        """Admit the requests that fit, and run one burst."""
        joining = self._joining()
        if not (joining or self._rows):
            return []
        self.meter.set(len(self._rows) + joining)
        try:
            slots = self._slots = self._slots or self._borrowed.enter_context(self.borrow_slots())
            if joining:
                self._admit(slots, [self._waiting.popleft() for _ in range(joining)])
            # Beside a background thread the trainer is at work, and its waits for the whole GPU would break a capture.
            self._burst(slots, may_capture=not unattended)
            return self._retire(slots)
        finally:
            self.meter.set(0)

    def unfinished(self) -> Replies:
        return [row.reply() for row in self._rows if row.made]

    def pause(self) -> Replies:
        replies = self.unfinished()
        self._waiting = deque()
        self._rows = []
        self._slots = None
        self._borrowed.close()
        return replies

    def _joining(self) -> int:
        room = self.max_batch - len(self._rows)
        if room < len(self._waiting) and room < _SMALLEST_ADMISSION * self.max_batch:
            return 0
        return min(room, len(self._waiting))

    def _admit(self, slots: Slots, requests: list[Request]) -> None:
        prefixes, prompt_of_row = distinct([request.prefix[:-1] for request in requests])
        prompts = [Prompt(ids) for ids in prefixes]
        rows = padded_rows(len(self._rows) + len(requests), self.max_batch)
        slots.reserve(rows, new_pages=sum(pages_for(len(ids)) for ids in prefixes))
        for prompt in prompts:
            prompt.pages = slots.take_pages(pages_for(len(prompt.ids)))
        first_rows: dict[Prompt, int] = {}
        sources = []
        targets = []
        for request, number in zip(requests, prompt_of_row, strict=True):
            prompt = prompts[number]
            if first_rows.setdefault(prompt, len(self._rows)) != len(self._rows):
                sources.append(first_rows[prompt])
                targets.append(len(self._rows))
            prompt.rows += 1
            self._rows.append(SlotRow(request, self.sampling, prompt))
        self._prefill(slots, {prompt: row for prompt, row in first_rows.items() if len(prompt.ids)})
        self._start_empty(slots, {prompt: row for prompt, row in first_rows.items() if not len(prompt.ids)})
        _copy_rows(slots, sources, targets)

    def _prefill(self, slots: Slots, first_rows: dict[Prompt, int]) -> None:
        if not first_rows:
            return
        device = slots.decoder.device
        prefixes = [prompt.ids for prompt in first_rows]
        prompts = DecodeRows([len(ids) for ids in prefixes], list(range(len(prefixes))), 0, device)
        pages = np.zeros((len(prefixes), pages_for(max(prompts.prompt_lengths)), 1), np.int64)
        for own, prompt in zip(pages, first_rows, strict=True):
            own[: len(prompt.pages), 0] = prompt.pages
        places = torch.from_numpy(pages * PAGE_TOKENS + np.arange(PAGE_TOKENS)).flatten(1).to(device)
        joining = Joining(prompts, places, torch.tensor(list(first_rows.values()), device=device))
        _, routes = prefill(
            slots.decoder,
            prefixes,
            prompts,
            lambda layer, *inputs, **weights: slots.caches[layer].prefill(joining, *inputs, **weights),
            self.sampling.routes,
        )
        for prompt, own_routes in zip(first_rows, routes, strict=False):
            prompt.routes = own_routes

    def _start_empty(self, slots: Slots, first_rows: dict[Prompt, int]) -> None:
        """A prefix of one token leaves nothing to prefill."""
        experts = slots.decoder.model.experts
        for prompt, row in first_rows.items():
            for cache in slots.caches:
                cache.clear_row(row)
            if self.sampling.routes and experts:
                prompt.routes = np.empty((0, len(experts.layers), experts.top_k), route_dtype(experts))

    def _burst(self, slots: Slots, may_capture: bool) -> None:
        rows = self._rows
        shape = self._shape(slots)
        steps = min(BURST_STEPS, max(row.tokens_left for row in rows))
        missing = [pages_for(row.made + min(steps, row.tokens_left)) - len(row.pages) for row in rows]
        slots.reserve(
            shape.rows,
            new_pages=sum(missing),
            stops_a_row=max(len(row.sampling.stop_token_ids) for row in rows),
            pages_a_row=max(len(row.prompt.pages) + len(row.pages) + n for row, n in zip(rows, missing, strict=True)),
        )
        inputs = slots.step.idle_inputs(shape)
        for slot, row in enumerate(rows):
            row.pages += slots.take_pages(missing[slot])
            row.write(inputs, slot, steps, slots.decoder.model.vocab_size)
        slots.run(shape, inputs, steps, may_capture)
        outputs = slots.step.download(shape, len(rows), steps)
        for slot, row in enumerate(rows):
            row.read(outputs, slot)

    def _shape(self, slots: Slots) -> StepShape:
        model = slots.decoder.model
        limited = [row.sampling for row in self._rows if row.sampling.truncates and row.sampling.temperature]
        candidates = max((power_of_two(each.top_k or model.vocab_size) for each in limited), default=0)
        return StepShape(
            rows=padded_rows(len(self._rows), self.max_batch),
            candidates=min(candidates, model.vocab_size),
            masks=any(row.records_mask for row in self._rows),
            routes=self.sampling.routes and model.experts is not None,
        )

    def _retire(self, slots: Slots) -> Replies:
        """Remove the rows that have ended. The last rows fill their gaps, so that a smaller batch can hold the rest."""
        rows = self._rows
        ended = [row for row in rows if row.ending]
        for row in ended:
            slots.free_pages(row.pages)
            row.prompt.rows -= 1
            if not row.prompt.rows:
                slots.free_pages(row.prompt.pages)
        left = len(rows) - len(ended)
        gaps = [slot for slot in range(left) if rows[slot].ending]
        movers = [slot for slot in range(left, len(rows)) if not rows[slot].ending]
        for gap, mover in zip(gaps, movers, strict=True):
            rows[gap] = rows[mover]
        del rows[left:]
        _copy_rows(slots, movers, gaps)
        return [row.reply() for row in ended]


def _copy_rows(slots: Slots, sources: list[int], targets: list[int]) -> None:
    if sources:
        device = slots.decoder.device
        pairs = staged(np.array([sources, targets], np.int64), device).to(device, non_blocking=True)
        for cache in slots.caches:
            cache.copy_rows(pairs[0], pairs[1])
