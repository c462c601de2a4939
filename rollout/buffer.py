"""Groups of responses in the making. They outlast a change of weights, and keep what each token was sampled with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.engine import Engine, Generation, Replies
from rollout.types import NO_TOKENS, Completion, Ids, Request, Sampling


@dataclass(eq=False)
class Group:
    number: int
    prompt_ids: Ids
    responses: list[Completion]
    versions: list[Ids]
    """For each response, the version of the weights that sampled each token."""

    @property
    def unfinished(self) -> int:
        return sum(response.ending is None for response in self.responses)

    def staleness(self, version: int) -> int:
        return max((version - int(versions[0]) for versions in self.versions if len(versions)), default=0)


def response_seeds(seed: int, group: int, count: int) -> list[int]:
    seeds: list[int] = np.random.SeedSequence(seed, spawn_key=[group]).generate_state(count, np.uint64).tolist()
    return seeds


class RolloutBuffer:
    def __init__(self, engine: Engine, sampling: Sampling, seed: int, group_size: int) -> None:
        self._engine = engine
        self._sampling = sampling
        self._seed = seed
        self._group_size = group_size
        self.groups: dict[int, Group] = {}
        """In the order of admission."""
        self.version = 0
        """Of the engine's weights. Change it only while paused."""
        self._generation: Generation | None = None
        self._in_flight: dict[Request, tuple[Group, int]] = {}

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def admit(self, prompts: Iterable[tuple[int, Ids]]) -> None:
        size = self._group_size
        groups = [Group(number, ids, [NO_TOKENS] * size, [NO_TOKENS.ids] * size) for number, ids in prompts]
        self.groups.update((group.number, group) for group in groups)
        if self._generation:
            self._generation.add(self._requests(groups))

    def resume(self) -> Generation:
        if self._generation is None:
            self._generation = self._engine.start(self._sampling)
            self._generation.add(self._requests(self.groups.values()))
        return self._generation

    def poll(self) -> list[Group]:
        """Generate for a moment, and return the groups that this completed."""
        return self._absorb(self.resume().poll())

    @contextmanager
    def unattended(self) -> Iterator[None]:
        try:
            with self.resume().unattended():
                yield
        finally:
            self.pause()

    def pause(self) -> None:
        generation = self._generation
        self._generation = None
        if generation:
            self._absorb(generation.pause())
            self._in_flight.clear()

    def state(self) -> dict[str, Any]:
        """Plain values and arrays, while paused. Arrays are never changed in place, so they need no copy."""

        def responses(group: Group) -> list[dict[str, Any]]:
            return [
                vars(r) | {"versions": versions} for r, versions in zip(group.responses, group.versions, strict=True)
            ]

        groups = self.groups.values()
        saved = [
            {"number": each.number, "prompt_ids": each.prompt_ids, "responses": responses(each)} for each in groups
        ]
        return {"version": self.version, "groups": saved}

    def restore(self, state: dict[str, Any]) -> None:
        self.version = state["version"]
        self.groups = {}
        for group in state["groups"]:
            saved = group["responses"]
            responses = [*map(_completion, saved)]
            versions = [each["versions"] for each in saved]
            self.groups[group["number"]] = Group(group["number"], group["prompt_ids"], responses, versions)

    def _requests(self, groups: Iterable[Group]) -> list[Request]:
        owners = {
            Request(group.prompt_ids, seed, response.ids, response.sampled, group.number): (group, member)
            for group in groups
            for member, (response, seed) in enumerate(
                zip(group.responses, response_seeds(self._seed, group.number, self._group_size), strict=True)
            )
            if response.ending is None
        }
        self._in_flight |= owners
        return list(owners)

    def _absorb(self, replies: Replies) -> list[Group]:
        touched = {}
        for request, more in replies:
            group, member = self._in_flight.pop(request)
            group.responses[member] = group.responses[member].then(more)
            group.versions[member] = np.append(group.versions[member], np.full(len(more.ids), self.version, np.int32))
            touched[group.number] = group
        return [group for group in touched.values() if not group.unfinished]


def _completion(saved: dict[str, Any]) -> Completion:
    episode = saved.get("sampled"), tuple(saved.get("turn_rewards", ())), saved.get("error")
    return Completion(saved["ids"], saved["logprobs"], saved["ending"], saved["routes"], *episode)
