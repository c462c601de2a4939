"""The device's memory for decoding in slots: the caches, the step's buffers, and the graphs that use them."""

from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from moe.pages import SPARE_PAGE, pages_for
from rollout.embedded.decoder import Decoder
from rollout.embedded.graphs import CudaGraphs
from rollout.embedded.static_step import Inputs, StaticStep, StepShape

_FEWEST_ROWS = 4
_CACHE_GROWTH = 1.5


class SlotPlan(NamedTuple):
    """The rows and the cached tokens that there is room for beside the trainer."""

    rows: int
    tokens: int


class _Capacity(NamedTuple):
    rows: int = 0
    pages: int = 0
    stops_a_row: int = 8
    pages_a_row: int = 8


def power_of_two(count: int) -> int:
    """The smallest one that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def padded_rows(rows: int, max_batch: int) -> int:
    """The batch size at which this many rows decode."""
    return min(max(_FEWEST_ROWS, power_of_two(rows)), max_batch)


class Slots:
    """It outlives a generation, so that the next one replays the same graphs. It grows only when rows need more."""

    def __init__(self, decoder: Decoder, graphs: CudaGraphs | None, plan: SlotPlan | None) -> None:
        """Without `graphs`, steps run eagerly. The cache grows past the `plan` only if its rows need it."""
        self.decoder = decoder
        self.caches = [spec.attention.slot_cache(decoder.device, decoder.dtype) for spec in decoder.model.layer_specs]
        self._graphs = graphs
        self._plan = plan
        self._capacity = _Capacity()
        self._free_pages: list[int] = []
        self._uncaptured: set[StepShape] = set()
        self.reserve(rows=1)

    @property
    def exceeds_plan(self) -> bool:
        plan = self._plan
        return plan is not None and (self._capacity.rows > plan.rows or self._capacity.pages > pages_for(plan.tokens))

    def reserve(self, rows: int, new_pages: int = 0, stops_a_row: int = 0, pages_a_row: int = 0) -> None:
        """Make room for all of this. If anything has to move, the graphs are captured again as they are needed."""
        old = self._capacity
        pages = old.pages
        if not pages or new_pages > len(self._free_pages):
            needed = max(pages, 1) + new_pages - len(self._free_pages)
            pages = int(_CACHE_GROWTH * needed)
            if self._plan and needed <= pages_for(self._plan.tokens):
                pages = min(pages, pages_for(self._plan.tokens))
        new = _Capacity(*map(max, old, (rows, pages, power_of_two(stops_a_row), power_of_two(pages_a_row))))
        if new == old:
            return
        if self._graphs:
            self._graphs.clear()
        for cache in self.caches:
            cache.grow(new.rows, new.pages)
        self.step = StaticStep(self.decoder, self.caches, new.rows, new.stops_a_row, new.pages_a_row)
        self._free_pages += (page for page in range(old.pages, new.pages) if page != SPARE_PAGE)
        self._capacity = new

    def take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def free_pages(self, pages: list[int]) -> None:
        self._free_pages += pages

    def free_all_pages(self) -> None:
        self._free_pages = [page for page in range(self._capacity.pages) if page != SPARE_PAGE]

    def run(self, shape: StepShape, inputs: Inputs[NDArray[Any]], steps: int, may_capture: bool) -> None:
        """Queue a burst of steps on the device."""
        self.step.upload(shape, inputs)
        step = partial(self.step, shape)
        graphs = self._graphs
        for _ in range(steps):
            if graphs and shape in graphs:
                graphs.replay(shape)
            elif graphs and may_capture:
                graphs.run_and_capture(shape, step)
            else:
                self._uncaptured.add(shape)
                step()

    def run_idle(self, shape: StepShape, may_capture: bool) -> None:
        """One step without rows. It would spoil the states of running ones."""
        self.run(shape, self.step.idle_inputs(shape), 1, may_capture)

    def capture_missed(self) -> None:
        """Capture the shapes that ran when no capture was allowed. No row may be running."""
        while self._graphs and self._uncaptured:
            if (shape := self._uncaptured.pop()) not in self._graphs:
                self.run_idle(shape, may_capture=True)
