"""What the loop asks of any source of samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from itertools import chain

from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.batching.rank_batches import Example
from megatron_rl.checkpoints.state import State
from megatron_rl.config import Config
from megatron_rl.utils.errors import TrainingError
from rollout.replay import ReplayEngine
from rollout.types import Sample


@dataclass(frozen=True)
class Batch:
    """The complete, graded groups that one step uses up."""

    groups: list[list[Sample]]
    filtered: list[list[Sample]]
    samples: list[Sample]
    """Those that go on to get advantages, in the order that the token budget takes them."""


@dataclass
class PromptCounters:
    """Prompts since the run began. Those drawn and not listed otherwise are in the pool."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    over_budget: int = 0
    retired: int = 0

    def enter(self, batch: Batch, mini_batches: Sequence[Sequence[Example]]) -> None:
        trained = len({example.sample.group for example in chain.from_iterable(mini_batches)})
        self.trained += trained
        self.filtered += len(batch.filtered)
        self.over_budget += len(batch.groups) - len(batch.filtered) - trained

    def metrics(self, in_pool: int) -> dict[str, float]:
        return {f"prompts/{name}": count for name, count in (asdict(self) | {"in_pool": in_pool}).items()}


class RolloutManager(ABC):
    uses_engine = True

    def __init__(self, config: Config) -> None:
        self._counters = PromptCounters()
        self._filter = GroupFilter(config)

    @abstractmethod
    def collect(self, step: int, poll_interrupts: Callable[[], None]) -> Batch:
        """The batch stays with the source until it is settled, so a step that fails loses none of it.

        `poll_interrupts` is called often, and may raise.
        """

    def during_training(self) -> AbstractContextManager[None]:
        """The engine is idle afterwards."""
        return nullcontext()

    @abstractmethod
    def commit(self, batch: Batch, mini_batches: Sequence[Sequence[Example]]) -> dict[str, float]:
        """Account for a step that has been made. The engine gets the new weights before the next `collect`."""

    @abstractmethod
    def retire_all(self) -> None:
        """Drop all that the weights so far have sampled."""

    def ends_epoch(self, step: int) -> bool:
        """Such a step is evaluated and saved."""
        return False

    def accounts(self) -> dict[str, float]:
        return self._counters.metrics(in_pool=0)

    def state(self) -> State:
        return {"prompts": asdict(self._counters), "filter": self._filter.state()}

    def restore(self, state: State) -> None:
        self._counters = PromptCounters(**state["prompts"])
        if "filter" in state:
            self._filter.restore(state["filter"])


class ReplayedRollouts(RolloutManager):
    def __init__(self, files: ReplayEngine, config: Config) -> None:
        super().__init__(config)
        self._files = files

    def collect(self, step: int, poll_interrupts: Callable[[], None]) -> Batch:
        samples = self._files.collect(step)
        groups = dict[int, list[Sample]]()
        for sample in samples:
            groups.setdefault(sample.group, []).append(sample)
        filtered = {number: group for number, group in groups.items() if not self._filter.passes(group)}
        if len(filtered) == len(groups):
            raise TrainingError(f"{self._filter.describe(list(filtered.values()))}. The replayed step has no others")
        kept = [sample for sample in samples if sample.group not in filtered]
        return Batch(list(groups.values()), list(filtered.values()), kept)

    def commit(self, batch: Batch, mini_batches: Sequence[Sequence[Example]]) -> dict[str, float]:
        self._counters.drawn += len(batch.groups)
        self._counters.enter(batch, mini_batches)
        return self._filter.observe(batch.groups)

    def retire_all(self) -> None:
        """A file's samples are used up by their step, so none are held."""
