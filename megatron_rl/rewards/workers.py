"""A node's grader processes. They start as they are needed, and one that hangs or dies is replaced."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from megatron_rl.config import Config
from megatron_rl.rewards.scoring import GraderJob, Score
from megatron_rl.sandbox.sandbox import longest_seconds
from megatron_rl.utils.cores import usable_cores

_START_SECONDS = 600
_MOST_WORKERS = 32


class GraderPool(Protocol):
    async def prepare(self, graders: Sequence[str]) -> list[str]:
        """What keeps these graders from working."""

    async def score(self, job: GraderJob) -> Score: ...

    async def close(self) -> None: ...


class _Process:
    def __init__(self, config: Config) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        command = [sys.executable, "-m", "megatron_rl.rewards.worker", str(theirs.fileno())]
        with theirs:
            options = {"pass_fds": [theirs.fileno()], "env": {"OMP_NUM_THREADS": "1", **os.environ}}
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)  # type: ignore[call-overload]
        self._unsent = pickle.dumps(config)
        self.prepared = set[str]()

    async def ask(self, job: GraderJob, seconds: float) -> Score:
        message = self._unsent + pickle.dumps(job)
        self._unsent = b""
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_sendall(self._socket, message)
            reply: Score = pickle.loads(await self._receive(int.from_bytes(await self._receive(8))))
        return reply

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> int:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._socket.close()
        return int(self._process.wait())

    async def _receive(self, size: int) -> bytes:
        received = b""
        while len(received) < size:
            if not (more := await asyncio.get_running_loop().sock_recv(self._socket, size - len(received))):
                raise ConnectionResetError
            received += more
        return received


class LocalGraderPool:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._idle = list[_Process]()
        self._count = config.reward.workers or min(usable_cores(), _MOST_WORKERS)
        self._room = asyncio.Semaphore(self._count)

    async def count(self) -> int:
        return self._count

    async def prepare(self, graders: Sequence[str]) -> list[str]:
        scores = {grader: await self.score(GraderJob(grader)) for grader in graders}
        return [f"the reward {grader}: {score.error}" for grader, score in scores.items() if score.error]

    async def score(self, job: GraderJob) -> Score:
        async with self._room:
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().kill()
            process = self._idle.pop() if self._idle else _Process(self._config)
            try:
                score = await self._ask(process, job)
            except TimeoutError:
                process.kill()
                limit = f"reward.timeout_seconds={self._config.reward.timeout_seconds:g}"
                return Score(0.0, error=f"it did not answer within {limit}, and was killed")
            except ConnectionError:
                return Score(0.0, error=f"its process died, with code {process.kill()}")
            except BaseException:
                process.kill()
                raise
            self._idle.append(process)
            return score

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def _ask(self, process: _Process, job: GraderJob) -> Score:
        if job.grader not in process.prepared:  # Imports may be slow, and do not count against the deadline.
            score = await process.ask(GraderJob(job.grader), _START_SECONDS)
            if score.error or not job.problem:
                return score
            process.prepared.add(job.grader)
        seconds = self._config.reward.timeout_seconds
        if job.grader == "code" and job.problem and job.problem.tests:
            seconds += longest_seconds(self._config.sandbox, len(job.problem.tests.cases))
        if job.turns:  # Earlier turns may have to be played again.
            seconds += longest_seconds(self._config.sandbox, 1) * (self._config.environment.name == "python")
            seconds *= 1 if job.turns.state else max(1, len(job.turns.responses))
        return await process.ask(job, seconds)
