"""Processes beside the driver that send its requests to SGLang and parse the replies, from both ends.

Parsing a large step's JSON would take the driver minutes, on one core. Each kind of reader has a module that calls
`serve`, and its processes run `python -m MODULE SOCKET`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from itertools import count
from typing import Any, Protocol

from megatron_rl.rewards.process import GraderProcess, become_grader
from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.user_process import encode, read_messages
from moe.errors import EngineError

_CORES_PER_READER = 4  # The node also has ranks, servers and graders.
_MOST_READERS = 16


class ReaderLostError(EngineError):
    """A reader's process has ended."""


class ReaderPool[Call, Answer]:
    """Its processes start as they are needed, and end when the event loop that calls it is closed."""

    def __init__(self, module: str, *settings: Any) -> None:
        """Each process makes its `Reader` from `settings`."""
        self._module = module
        self._settings = settings
        self._size = min(max(1, usable_cores() // _CORES_PER_READER), _MOST_READERS)
        self._processes: dict[int, _ReaderProcess[Call, Answer]] = {}

    async def ask(self, place: int, call: Call) -> Answer:
        """Calls with the same `place` go to the same process. If that has ended, a new one replaces it."""
        place %= self._size
        if place not in self._processes or self._processes[place].has_ended:
            self._processes[place] = _ReaderProcess(self._module, self._settings)
        return await self._processes[place].ask(call)


class _ReaderProcess[Call, Answer]:
    """The driver's end of one process."""

    def __init__(self, module: str, settings: tuple[Any, ...]) -> None:
        self.has_ended = False
        self._process = GraderProcess()
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}
        self._started = asyncio.create_task(self._start(module, settings))
        self._listening = asyncio.create_task(self._listen())

    async def ask(self, call: Call) -> Answer:
        await asyncio.shield(self._started)
        if self.has_ended:
            raise ReaderLostError("the process that reads SGLang's replies died as it started")
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._process.send((number, call))
        try:
            return await self._waiting[number]
        except asyncio.CancelledError:
            if not self.has_ended:
                self._process.send((number, None))  # Or it might reach the server in the middle of a weight sync.
            raise
        finally:
            del self._waiting[number]

    async def _start(self, module: str, settings: tuple[Any, ...]) -> None:
        await self._process.start(module)
        self._process.send(settings)

    async def _listen(self) -> None:
        await self._started
        try:
            while True:
                number, answer = await self._process.receive()
                self._settle(number, answer)
        except (ConnectionError, EOFError):
            pass
        finally:
            self.has_ended = True
            lost = ReaderLostError(f"the process that reads SGLang's replies died, with code {self._process.kill()}")
            for number in self._waiting:
                self._settle(number, lost)

    def _settle(self, number: int, answer: Answer | Exception) -> None:
        future = self._waiting.get(number)
        if future is None or future.done():  # It was cancelled.
            return
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)


class Reader[Call](Protocol):
    """What a reader's process does with each call."""

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        """Schedules a coroutine on the event loop that makes the requests."""

    async def read(self, call: Call) -> Any:
        """Returns the answer, or an error for the driver to raise. Either must survive pickling."""


def serve[Call](descriptor: int, make_reader: Callable[..., Reader[Call]]) -> None:
    """Takes the pool's settings, and then numbered calls. A number without a call cancels its request."""
    with become_grader(descriptor) as connection, connection.makefile("rb") as incoming:
        messages = read_messages(incoming)
        reader = make_reader(*next(messages))
        running: dict[int, Future[None]] = {}

        async def answer(number: int, call: Call) -> None:
            connection.sendall(encode((number, await reader.read(call))))

        def begin(number: int, call: Call) -> None:
            running[number] = reader.start(answer(number, call))
            running[number].add_done_callback(lambda _: running.pop(number))

        for number, call in messages:
            if call:
                begin(number, call)
            elif future := running.get(number):
                future.cancel()
