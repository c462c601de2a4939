"""Runs rollout functions on any engine. A rollout function is an async function that makes one response.

It gets an `Episode`, through which it samples turns, adds observations and gives rewards. The episode records the
tokens, so sampled ids are never decoded and encoded again. When the engine pauses for new weights, the function simply
waits longer for its turn. After a resume the function starts again, on an episode that holds the saved tokens.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import numpy as np

from rollout.engine import Generation, Replies, Sampler
from rollout.types import NO_TOKENS, Completion, Ending, Ids, Request, Sampling, turns_of

_POLL_SECONDS = 0.1

type StartEpisode = Callable[[Episode], Awaitable[Ending]]
"""Calls a rollout function on an episode. The function returns "stop", or "length" if it ran out of tokens."""


class Episode:
    """One response in the making: the model's turns, with any observations between them."""

    def __init__(self, request: Request, sampling: Sampling, ask_for_turn: Callable[["Episode"], None]) -> None:
        self.request = request
        """The prompt, and the tokens that the episode had when the engine last started."""
        self.new = NO_TOKENS
        """The tokens and rewards since then."""
        self.turn_ended: asyncio.Future[Ending] | None = None
        """Set while the rollout function waits for a turn."""
        self._sampling = sampling
        self._ask_for_turn = ask_for_turn

    @property
    def current(self) -> Request:
        return self.request if self.new is NO_TOKENS else self.request.extended(self.new)

    @property
    def turns(self) -> list[Ids]:
        """The model's turns so far."""
        current = self.current
        return turns_of(current.so_far, current.sampled)

    @property
    def tokens_left(self) -> int:
        return self._sampling.max_new_tokens - len(self.request.so_far) - len(self.new.ids)

    async def generate(self) -> Ending:
        """Sample to the end of the model's turn. In a resumed episode, that turn may have begun, or even ended."""
        turn = self.current.turn_so_far
        if len(turn) and self._sampling.has_stopped(NO_TOKENS.ids, turn):
            return "stop"
        self.turn_ended = asyncio.get_running_loop().create_future()
        self._ask_for_turn(self)
        return await self.turn_ended

    def observe(self, ids: Ids, reward: float, error: str | None = None) -> None:
        """Reward the last turn, and add tokens that the model will see but is not trained on."""
        logprobs = np.zeros(len(ids), np.float32)
        sampled = np.zeros(len(ids), bool)
        self.new = self.new.then(Completion(ids, logprobs, None, None, sampled, (reward,), error))


class EpisodeSampler(Sampler):
    """Each request becomes a call of a rollout function. This is also the `Generation` that `start` returns.

    The functions run only inside `add`, `poll` and `pause`, while the caller waits. So they need no locks, and their
    requests reach the engine in the same order every time.
    """

    def __init__(self, engine: Sampler, start_episode: StartEpisode) -> None:
        self._engine = engine
        self._start_episode = start_episode
        self._loop = asyncio.new_event_loop()
        # The caller's own thread may be running another event loop, as a notebook's does.
        self._thread = ThreadPoolExecutor(1, "episodes")
        self._tasks: dict[Episode, asyncio.Task[None]] = {}
        self._paused: dict[tuple[int, int], Episode] = {}
        """By their prompts' numbers and their seeds."""
        self._active: dict[Episode, None] = {}
        """The episodes that owe the caller a reply, as an ordered set."""
        self._wanting_turns: list[Episode] = []
        self._in_engine: dict[Request, Episode] = {}
        self._ended: list[Episode] = []
        self._failure: Exception | None = None
        self._has_news = asyncio.Event()

    def start(self, sampling: Sampling) -> Generation:
        self._generation = self._engine.start(sampling)
        self._sampling = sampling
        return self

    def add(self, requests: Sequence[Request]) -> None:
        """The first call after a pause names the episodes that go on. The others are cancelled."""
        for request in requests:
            episode = self._paused.pop((request.number, request.seed), None)
            if episode is None:
                episode = Episode(request, self._sampling, self._ask_for_turn)
                self._tasks[episode] = self._loop.create_task(self._run(episode, self._start_episode(episode)))
            episode.request = request
            self._active[episode] = None
            if episode.turn_ended:
                self._ask_for_turn(episode)
        while self._paused:
            self._tasks[self._paused.popitem()[1]].cancel()
        self._run_functions()
        self._send_requests()

    def poll(self) -> Replies:
        if self._in_engine:
            self._receive(self._generation.poll())
        if len(self._in_engine) < len(self._active):
            self._run_functions(0 if self._in_engine or self._ended else _POLL_SECONDS)
            self._send_requests()
        if self._failure:
            raise self._failure
        return self._take(self._ended)

    def unattended(self) -> AbstractContextManager[None]:
        return self._generation.unattended()

    def pause(self) -> Replies:
        self._receive(self._generation.pause())
        self._run_functions()
        self._in_engine.clear()
        self._wanting_turns.clear()
        unfinished = [episode for episode in self._active if episode in self._tasks]
        self._paused |= {(episode.request.number, episode.request.seed): episode for episode in unfinished}
        return self._take(list(self._active))

    def close(self) -> None:
        """Cancel the episodes that have not ended."""
        self._thread.submit(self._loop.run_until_complete, self._cancel_all()).result()
        self._thread.shutdown()
        self._loop.close()
        self._paused.clear()  # They refer back to this object, and would keep the engine's weights in memory.

    async def _cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _run(self, episode: Episode, rollout: Awaitable[Ending]) -> None:
        try:
            ending = await rollout
            episode.new = replace(episode.new, ending=ending)
            self._ended.append(episode)
        except Exception as error:
            self._failure = self._failure or error
        finally:
            del self._tasks[episode]
            self._has_news.set()

    def _ask_for_turn(self, episode: Episode) -> None:
        self._wanting_turns.append(episode)
        self._has_news.set()

    def _run_functions(self, seconds: float = 0) -> None:
        """Let the rollout functions that can go on do so. Wait this long for one to end or to ask for a turn."""

        async def run() -> None:
            if seconds:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), seconds)
            await asyncio.sleep(0)

        self._has_news.clear()
        self._thread.submit(self._loop.run_until_complete, run()).result()

    def _send_requests(self) -> None:
        requests = {episode.current: episode for episode in self._wanting_turns}
        self._wanting_turns.clear()
        if requests:
            self._in_engine |= requests
            self._generation.add(list(requests))

    def _receive(self, replies: Replies) -> None:
        for request, turn in replies:
            episode = self._in_engine.pop(request)
            # It is for the rollout function to say whether the end of a turn is the end of the episode.
            episode.new = episode.new.then(replace(turn, ending=None) if turn.ending else turn)
            if turn.ending and episode.turn_ended:
                episode.turn_ended.set_result(turn.ending)
                episode.turn_ended = None

    def _take(self, episodes: list[Episode]) -> Replies:
        """Hand these episodes' new tokens to the caller."""
        replies = [(episode.request, episode.new) for episode in episodes if episode.new is not NO_TOKENS]
        for episode in episodes:
            del self._active[episode]
            episode.new = NO_TOKENS
        self._ended = []
        return replies
