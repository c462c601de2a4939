"""Turns a Ray actor that hangs into one that has died. Ray notices only deaths, and a call would wait for ever."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray

_log = logging.getLogger(__name__)
_PINGS_PER_DEADLINE = 4
_watchdogs: set[asyncio.Task[None]] = set()


def kill_when_silent(actor: Any, name: str, seconds: float, start_seconds: float) -> asyncio.Task[None]:
    """Pings an async actor until the task is cancelled or its event loop closes. Ray restarts the actor if it may.

    An actor answers nothing while it imports its libraries, so its first ping has `start_seconds`.
    """
    task = asyncio.create_task(_watch(actor, name, seconds, start_seconds))
    _watchdogs.add(task)  # The event loop keeps only a weak reference.
    task.add_done_callback(_watchdogs.discard)
    return task


async def _watch(actor: Any, name: str, seconds: float, start_seconds: float) -> None:
    deadline = start_seconds
    while ray.is_initialized():  # A call without a connection would start a new cluster.
        try:
            with suppress(ray.exceptions.RayError):  # The actor's callers deal with its death.
                await asyncio.wait_for(actor.__ray_ready__.remote(), deadline)
        except TimeoutError:
            _log.warning("%s did not answer for %g s, and is killed.", name, deadline)
            ray.kill(actor, no_restart=False)
            deadline *= 2  # Or one that is only slow to start again would be killed again and again.
        else:
            deadline = seconds
        await asyncio.sleep(seconds / _PINGS_PER_DEADLINE)
