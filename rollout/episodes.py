"""Multi-turn episodes on any engine. An episode is one response, with the environment's observations inside it.

Sampled ids are never decoded and encoded again: an observation's tokens are only put after them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollout.engine import Engine, Generation, Replies, Usage
from rollout.types import NO_TOKENS, Completion, Ending, Ids, Request, Sampling, WeightSource, turns_of

_POLL_SECONDS = 0.1


class Reaction(NamedTuple):
    """The environment's, to one turn."""

    observation: Ids | None
    """With the template's tokens around it. Nothing ends the episode."""
    reward: float = 0.0
    state: bytes | None = None
    error: str | None = None


type React = Callable[[Request, list[Ids], bytes | None], Future[Reaction]]
"""Takes the episode, its turns so far, and the state before the last one, if that is known."""


class _Asked(NamedTuple):
    turns: int
    reaction: Future[Reaction]


class EpisodeEngine(Engine):
    def __init__(self, engine: Engine, react: React, max_turns: int) -> None:
        self._engine = engine
        self._react = react
        self._max_turns = max_turns
        self._asked: dict[int, _Asked] = {}

    def load_weights(self, weights: WeightSource) -> None:
        self._engine.load_weights(weights)

    def usage(self) -> Usage:
        return self._engine.usage()

    def start(self, sampling: Sampling) -> Generation:
        """Episodes that go on after a pause keep their environment. Those that do not are forgotten."""
        generation = _Episodes(self._engine.start(sampling), sampling, self._react, self._max_turns, self._asked)
        self._asked = generation.asked
        return generation


@dataclass(eq=False)
class _Episode:
    request: Request
    new: Completion = NO_TOKENS

    @property
    def current(self) -> Request:
        return self.request.extended(self.new)


class _Episodes:
    def __init__(
        self, inner: Generation, sampling: Sampling, react: React, max_turns: int, earlier: dict[int, _Asked]
    ) -> None:
        self._inner = inner
        self._sampling = sampling
        self._react = react
        self._max_turns = max_turns
        self._earlier = earlier
        self.asked = dict[int, _Asked]()
        """By each episode's seed."""
        self._speaking: dict[Request, _Episode] = {}
        self._waiting: dict[Future[Reaction], _Episode] = {}

    def add(self, requests: Sequence[Request]) -> None:
        speakers = []
        for request in requests:
            if request.seed in self._earlier:
                self.asked[request.seed] = self._earlier.pop(request.seed)
            has_spoken = len(request.so_far) and not request.observed
            if has_spoken and int(request.so_far[-1]) in self._sampling.stop_token_ids:
                self._ask(_Episode(request))
            else:
                speakers.append(_Episode(request))
        self._speak(speakers)

    def poll(self) -> Replies:
        if not self._speaking:
            wait(self._waiting, _POLL_SECONDS, FIRST_COMPLETED)
        ended = self._hear(self._inner.poll()) if self._speaking else []
        speakers: list[_Episode] = []
        for future in [future for future in self._waiting if future.done()]:
            episode = self._waiting.pop(future)
            self._observe(episode, future.result())
            (ended if episode.new.ending else speakers).append(episode)
        self._speak(speakers)
        return self._replies(ended)

    def unattended(self) -> AbstractContextManager[None]:
        return self._inner.unattended()

    def pause(self) -> Replies:
        episodes = [*self._hear(self._inner.pause()), *self._speaking.values(), *self._waiting.values()]
        self._speaking = {}
        self._waiting = {}
        return self._replies(episodes)

    def _replies(self, episodes: Sequence[_Episode]) -> Replies:
        for episode in episodes:
            if episode.new.ending:
                self.asked.pop(episode.request.seed, None)
        return [(episode.request, episode.new) for episode in episodes]

    def _speak(self, episodes: Sequence[_Episode]) -> None:
        if requests := {episode.current: episode for episode in episodes}:
            self._speaking |= requests
            self._inner.add(list(requests))

    def _hear(self, replies: Replies) -> list[_Episode]:
        """Returns the episodes that were cut off."""
        cut_off = []
        for request, turn in replies:
            episode = self._speaking.pop(request)
            episode.new = episode.new.then(replace(turn, ending=None) if turn.ending == "stop" else turn)
            if turn.ending == "stop":
                self._ask(episode)
            else:
                cut_off.append(episode)
        return cut_off

    def _ask(self, episode: _Episode) -> None:
        request = episode.current
        turns = turns_of(request.so_far, request.sampled)
        last = self.asked.get(request.seed)
        if not (last and last.turns == len(turns)):  # Or it was asked before a pause.
            state = last.reaction.result().state if last and last.turns == len(turns) - 1 else None
            last = self.asked[request.seed] = _Asked(len(turns), self._react(request, turns, state))
        self._waiting[last.reaction] = episode

    def _observe(self, episode: _Episode, reaction: Reaction) -> None:
        ids = reaction.observation
        room = self._sampling.max_new_tokens - len(episode.current.so_far)
        is_over = ids is None or self.asked[episode.request.seed].turns >= self._max_turns
        ending: Ending = "stop" if is_over else "length" if ids is not None and len(ids) >= room else None
        ids = NO_TOKENS.ids if ids is None or ending else ids
        unsampled = np.zeros(len(ids), np.float32), ending, None, np.zeros(len(ids), bool)
        episode.new = episode.new.then(Completion(ids, *unsampled, (reaction.reward,), reaction.error))
