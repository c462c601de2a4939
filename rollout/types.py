"""What engines take and give, and what the trainer learns from. Token ids go in and token ids come out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rollout.branches import Branch
from rollout.remote_arrays import RemoteArray, concatenated, rows_of
from rollout.sampling_mask import SamplingMask, joined_sampling_masks
from rollout.stop_strings import StopStrings

type Ids = NDArray[np.int32]
type Floats = NDArray[np.float32]
type Routes = NDArray[np.unsignedinteger]
"""`[tokens, MoE layers, top_k]`: the experts that each token was sent to. A response's last token is never fed."""
type Mask = NDArray[np.bool_]
type Message = dict[str, Any]
type Ending = Literal["stop", "length"] | None
type AnyRoutes = Routes | RemoteArray
type InputField = NDArray[Any] | RemoteArray
"""An entry for each token of a prompt and its response that the model is fed."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 is greedy, and reports log-probs at temperature 1."""
    stop_token_ids: frozenset[int] = frozenset()
    top_p: float = 1.0
    top_k: int | None = None
    routes: bool = False
    """Whether to record routes, where the engine can."""
    stop_strings: StopStrings | None = None
    for_training: bool = False
    """Whether the trainer needs the very distribution that each token was drawn from."""

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    @property
    def records_mask(self) -> bool:
        """If so, log-probs are renormalised over the sampling mask. Otherwise they are those before top-p and top-k."""
        return self.for_training and self.truncates

    def has_stopped(self, earlier: Ids, new: Ids) -> bool:
        """Whether the last of a turn's new tokens is a stop token, or completes a stop string."""
        if int(new[-1]) in self.stop_token_ids:
            return True
        return self.stop_strings is not None and self.stop_strings.has_stopped(earlier, new)

    def ending(self, request: "Request", new: Ids) -> Ending:
        """Why a response ends after these new tokens, or None if it goes on."""
        if self.has_stopped(request.turn_so_far, new):
            return "stop"
        return "length" if len(request.so_far) + len(new) >= self.max_new_tokens else None


@dataclass(frozen=True, eq=False)
class Completion:
    ids: Ids
    """The sampled tokens, the stop token included."""
    logprobs: Floats
    ending: Ending
    """Why the response ended, or None while it is only paused."""
    routes: AnyRoutes | None = None
    """The routes of the tokens that were fed, which are all before the last sampled one."""
    sampled: Mask | None = None
    """In an episode, false for the tokens of observations."""
    turn_rewards: tuple[float, ...] = ()
    error: str | None = None
    """Why the environment failed."""
    prompt_ids: Ids | None = None
    """The prompt that an environment or an agent gave this episode, in place of its group's."""
    branches: tuple[Branch, ...] = ()
    """Where an agent's episode is not one sequence. See rollout/branches.py."""
    messages: tuple[Message, ...] = ()
    """An episode as a conversation, from its prompt on."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """An episode's totals, such as its number of tool calls, by metric name."""
    begins_episode: bool = False
    """Whether this replaces all that the episode had before."""
    sampling_mask: SamplingMask | None = None
    """The ids that each token was drawn from, and over which `logprobs` are normalised."""

    @property
    def truncated(self) -> bool:
        return self.ending == "length"

    @property
    def size(self) -> int:
        """The number of sampled tokens, which leaves out observations."""
        return len(self.ids) if self.sampled is None else int(self.sampled.sum())

    def stopped_after(self, tokens: int) -> "Completion":
        """An engine's reply that ran on past a stop string, cut back to its first `tokens`."""
        surplus = len(self.ids) - tokens
        routes = rows_of(self.routes, slice(-surplus)) if surplus and self.routes is not None else self.routes
        mask = self.sampling_mask.first(tokens) if self.sampling_mask else None
        return Completion(self.ids[:tokens], self.logprobs[:tokens], "stop", routes, sampling_mask=mask)

    def then(self, more: "Completion") -> "Completion":
        """This completion, continued by another."""
        if more is NO_TOKENS:
            return self
        if self is NO_TOKENS:
            return more
        parts: list[Any] = [each.routes for each in (self, more) if each.size]
        metrics = Counter(self.metrics)
        metrics.update(more.metrics)
        return Completion(
            ids=np.append(self.ids, more.ids),
            logprobs=np.append(self.logprobs, more.logprobs),
            ending=more.ending,
            routes=concatenated(parts) if parts and all(part is not None for part in parts) else None,
            sampled=_joined_masks(self.sampled, len(self.ids), more),
            turn_rewards=self.turn_rewards + more.turn_rewards,
            error=more.error,
            prompt_ids=self.prompt_ids if more.prompt_ids is None else more.prompt_ids,
            branches=self.branches + more.branches,
            messages=self.messages + more.messages,
            metrics=metrics,
            begins_episode=self.begins_episode,
            sampling_mask=joined_sampling_masks([(each.sampling_mask, len(each.ids)) for each in (self, more)]),
        )


def _joined_masks(mask: Mask | None, length: int, more: Completion) -> Mask | None:
    if mask is None and more.sampled is None:
        return None
    parts = [(mask, length), (more.sampled, len(more.ids))]
    return np.concatenate([np.ones(count, bool) if part is None else part for part, count in parts])


def turns_and_observations(ids: Ids, sampled: Mask | None) -> list[Ids]:
    """A response in pieces: the model's first turn, the observation after it, its next turn, and so on."""
    return [ids] if sampled is None else np.split(ids, np.flatnonzero(np.diff(sampled)) + 1)


def turns_of(ids: Ids, sampled: Mask | None) -> list[Ids]:
    """The model's turns in a response: the stretches of sampled tokens."""
    return turns_and_observations(ids, sampled)[::2]


NO_TOKENS = Completion(np.empty(0, np.int32), np.empty(0, np.float32), None)


def observation(ids: Ids) -> Completion:
    """Tokens that the model is fed, but did not sample and is not trained on."""
    return Completion(ids, np.zeros(len(ids), np.float32), None, sampled=np.zeros(len(ids), bool))


@dataclass(frozen=True, eq=False)
class Request:
    """One response to generate. In the embedded engine its draws depend on `seed` alone, and not on the batch."""

    prompt_ids: Ids
    seed: int
    so_far: Ids = field(default_factory=lambda: NO_TOKENS.ids)
    """The tokens of a paused response. They count towards `max_new_tokens`."""
    sampled: Mask | None = None
    """Which tokens of `so_far` were sampled, and not observed. None means all."""
    number: int = 0
    """The number of its prompt in the order of drawing."""
    sampling: Sampling | None = None
    """Its own settings, in place of the generation's. Both must agree on `routes`."""
    routes_from: int | None = None
    """The first token whose route is wanted, where that is not the usual one."""

    def extended(self, more: Completion) -> "Request":
        if not len(more.ids):
            return self
        sampled = _joined_masks(self.sampled, len(self.so_far), more)
        return replace(self, so_far=np.append(self.so_far, more.ids), sampled=sampled, routes_from=None)

    @property
    def observed(self) -> int:
        """The number of observation tokens since the last sampled one."""
        return 0 if self.sampled is None else int(self.sampled[::-1].argmax())

    @property
    def turn_so_far(self) -> Ids:
        """The tokens that have been sampled since the last observation."""
        return self.so_far[:0] if self.observed else turns_of(self.so_far, self.sampled)[-1]

    @property
    def prefix(self) -> Ids:
        return np.concatenate([self.prompt_ids, self.so_far])

    @property
    def first_unrouted(self) -> int:
        """Earlier tokens keep the routes that they had when their successors were sampled."""
        if self.routes_from is not None:
            return self.routes_from
        return len(self.prompt_ids) + len(self.so_far) - self.observed - 1 if len(self.so_far) else 0


@dataclass(frozen=True, eq=False)
class Sample:
    """A graded response. Samples of one step with equal `group` share a baseline, and usually their prompt."""

    group: int
    prompt_ids: Ids
    response_ids: Ids
    reward: float
    logprobs: Floats | None = None
    """The engine's log-prob of each response token, where known."""
    truncated: bool = False
    text: str | None = None
    routes: AnyRoutes | None = None
    """The engine's routes for the prompt and the response."""
    versions: Ids | None = None
    """For each response token, the version of the weights that sampled it, counted in steps."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Each grader's score, before its weight."""
    failed: bool = False
    """Whether a grader failed on it."""
    outcome: float | None = None
    """The main grader's part of the reward, before any shaping."""
    sampled: Mask | None = None
    """In an episode, false for the tokens of observations. Those are fed, but never trained on."""
    token_rewards: Floats | None = None
    """The part of `reward` that is tied to each sampled token."""
    domain: str = ""
    """The part of the data that the prompt comes from. Metrics are split by domain."""
    data_source: str = ""
    extracted: str | None = None
    """The final answer or the program that the main grader found in the response."""
    reason: str | None = None
    """Why the main grader scored it so, or why a grader failed."""
    target_fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Further values for the loss, by name, with an entry for each response token. See batching/examples.py."""
    input_fields: Mapping[str, InputField] = field(default_factory=dict)
    """Further values for the model's layers, by name."""
    branches: tuple[Branch, ...] = ()
    """Where an agent's episode is not one sequence. See rollout/branches.py."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """By metric name, numbers whose means over a step's samples are logged."""
    details: Mapping[str, str] = field(default_factory=dict)
    """The values that a reward function returned beside its score, and which are no numbers."""
    sampling_mask: SamplingMask | None = None
    """The ids that each response token was drawn from. The engine and the ranks normalise over them."""

    @property
    def size(self) -> int:
        """The number of sampled tokens, which leaves out observations."""
        return len(self.response_ids) if self.sampled is None else int(self.sampled.sum())

    @property
    def main_reward(self) -> float:
        return self.reward if self.outcome is None else self.outcome
