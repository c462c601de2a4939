"""A sample that is ready for the loss, and the named per-token fields that travel with it.

The packer and the sharder copy these fields without knowing their names. A target field has an entry for each trained
token, and the loss reads it with `MicroBatch.target(name)`. An input field has an entry for each token that the model
is fed, and a layer reads it with `MicroBatch.input(name)`. An entry may be an array, such as a token's experts.
In a branching episode, input fields are laid out as rollout/branches.py says of routes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.sequences import TrainedSequence, trained_sequences
from rollout.types import InputField, Sample


class Passes(Enum):
    """What an update computes of an example. One that has no gradient needs a forward pass at most, for metrics."""

    NONE = auto()
    FORWARD = auto()
    BOTH = auto()


@dataclass(frozen=True)
class Example:
    """A sample's first `length` sampled tokens, each with this advantage and this weight in the loss."""

    sample: Sample
    length: int
    advantage: float | NDArray[np.floating] = 0.0
    weight: float = 0.0
    fields: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    """Further target fields that the trainer has computed, with a number for each sampled token."""
    needs_group: bool = False
    """Whether its loss depends on its group's other examples, which must then lie in the same pack."""
    teacher: int = 0
    """Its teacher's place in the config's list. Examples with different teachers never share a pack."""
    passes: Passes = Passes.BOTH
    """Examples with different passes never share a pack either."""

    @property
    def trained(self) -> NDArray[np.intp] | slice:
        """Where the trained tokens lie in the response, which may also hold an environment's observations."""
        return slice(self.length) if self.sample.sampled is None else np.flatnonzero(self.sample.sampled)[: self.length]

    @property
    def trained_places(self) -> NDArray[np.intp]:
        """Where they lie in the prompt and the response together."""
        return len(self.sample.prompt_ids) + np.arange(len(self.sample.response_ids))[self.trained]

    def sequences(self) -> list[TrainedSequence]:
        return trained_sequences(self.trained_places, self.sample.branches)

    def sequence_lengths(self) -> list[tuple[int, int, int]]:
        """For each sequence: its tokens in the prompt, its other tokens, and those that the one before it has too."""
        prompt_length = len(self.sample.prompt_ids)
        if not self.sample.branches:  # The driver asks this of every sample, so the usual case builds no path.
            trained = self.trained
            return [(prompt_length, trained.stop if isinstance(trained, slice) else int(trained[-1]) + 1, 0)]
        lengths = []
        for path, _, shared in self.sequences():
            in_prompt = int(path.searchsorted(prompt_length))
            lengths.append((in_prompt, len(path) - in_prompt, shared))
        return lengths

    def target_fields(self) -> dict[str, NDArray[Any]]:
        """All examples of a mini-batch must have the same ones."""
        sample = self.sample
        trained = self.trained

        def floats(values: float | NDArray[np.floating]) -> NDArray[np.float32]:
            return np.full(self.length, values[: self.length] if isinstance(values, np.ndarray) else values, np.float32)

        return {
            "token": sample.response_ids[trained].astype(np.int32),
            "engine_logprob": floats(np.nan if sample.logprobs is None else sample.logprobs[trained]),
            "is_right": np.full(self.length, sample.main_reward >= 1),
            "advantage": floats(self.advantage),
            "weight": floats(self.weight),
            **{name: values[trained] for name, values in sample.target_fields.items()},
            **{name: floats(values) for name, values in self.fields.items()},
        }

    def input_fields(self) -> dict[str, InputField]:
        """They cover the prompt and the response. One that any example of the mini-batch lacks is left out."""
        routes = {} if self.sample.routes is None else {"routes": self.sample.routes}
        return {**routes, **self.sample.input_fields}
