"""The rollout manager, which decides the samples that each step trains on, and counts what becomes of every prompt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import chain
from statistics import fmean

from more_itertools import map_reduce

from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.algorithms.totals import Metrics
from megatron_rl.batching.rank_batches import MiniBatches
from megatron_rl.checkpoints.state import State
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.data.problems import Problem
from megatron_rl.utils.errors import TrainingError
from rollout.engine import PollInterrupts
from rollout.replay import ReplayEngine
from rollout.types import Sample


@dataclass(frozen=True)
class Batch:
    """The complete, graded groups that one step uses up."""

    groups: list[list[Sample]]
    filtered: list[list[Sample]]
    """The groups that `algorithm.filter` dropped."""
    samples: list[Sample]
    """The samples that get advantages, in the order that the token budget takes them."""
    problems: Mapping[int, Problem] = field(default_factory=dict)
    """By group number, where the groups were generated from rows."""

    @property
    def mean_length(self) -> float:
        return fmean(sample.size for group in self.groups for sample in group)


class FilteredOutError(TrainingError):
    """`algorithm.filter` has dropped so many of a step's groups that the step cannot be filled."""

    def __init__(self, message: str, batch: Batch) -> None:
        super().__init__(message)
        self.batch = batch


@dataclass
class PromptCounters:
    """Prompts since the run began. A prompt that was drawn and is not counted otherwise is in the buffer."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    over_budget: int = 0
    retired: int = 0

    def count_step(self, batch: Batch, mini_batches: MiniBatches) -> None:
        trained = len({example.sample.group for example in chain.from_iterable(mini_batches)})
        self.trained += trained
        self.filtered += len(batch.filtered)
        self.over_budget += len(batch.groups) - len(batch.filtered) - trained


class RolloutManager(ABC):
    def __init__(self, algorithm: AlgorithmConfig) -> None:
        self._counters = PromptCounters()
        self._filter = GroupFilter(algorithm)

    @abstractmethod
    def collect(self, step: int, poll_interrupts: PollInterrupts) -> Batch:
        """The next step's batch. The manager keeps it until `commit`, so a step that fails loses nothing."""

    def generating_ahead(self) -> AbstractContextManager[None]:
        """In async mode, keep generating for later steps while this one trains. The engine is idle afterwards."""
        return nullcontext()

    def commit(self, batch: Batch, mini_batches: MiniBatches) -> Metrics:
        """Let go of a batch that has been trained on, and return the manager's metrics for the step."""
        self._counters.drawn += len(batch.groups)
        self._counters.count_step(batch, mini_batches)
        return self._filter.observe(batch.groups)

    def retire_all(self) -> None:  # noqa: B027 - only a manager that generates holds any
        """Drop every response that the weights so far have sampled."""

    def sample_again(self) -> None:  # noqa: B027 - only a manager that generates holds any
        """Keep the prompts that are under way, but start their responses again."""

    def ends_epoch(self, step: int) -> bool:
        """Whether the step ends an epoch of SFT. Such a step is evaluated and saved."""
        return False

    def guard_metrics(self, batch: Batch) -> Metrics:
        """What the collapse guard watches in a batch."""
        return {"rollout/length": batch.mean_length}

    def prompt_counts(self) -> dict[str, int]:
        return asdict(self._counters) | {"in_pool": 0}

    def state(self) -> State:
        return {"prompts": asdict(self._counters), "filter": self._filter.state()}

    def restore(self, state: State) -> None:
        self._counters = PromptCounters(**state["prompts"])
        if "filter" in state:
            self._filter.restore(state["filter"])


class ReplayedRollouts(RolloutManager):
    """Takes each step's samples from the files that an earlier run saved."""

    def __init__(self, files: ReplayEngine, algorithm: AlgorithmConfig) -> None:
        super().__init__(algorithm)
        self._files = files

    def collect(self, step: int, poll_interrupts: PollInterrupts) -> Batch:
        samples = self._files.collect(step)
        groups = map_reduce(samples, lambda sample: sample.group)
        filtered = {number: group for number, group in groups.items() if not self._filter.passes(group)}
        if len(filtered) == len(groups):
            raise TrainingError(f"{self._filter.describe(list(filtered.values()))}. The replayed step has no others")
        kept = [sample for sample in samples if sample.group not in filtered]
        return Batch(list(groups.values()), list(filtered.values()), kept)
