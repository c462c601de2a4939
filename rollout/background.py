"""An asyncio event loop in a background thread, for synchronous code that makes concurrent requests."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine from any thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def call[T](self, coroutine: Coroutine[Any, Any, T], cancellable: bool = True) -> T:
        """Awaits a coroutine from another event loop. If the caller is cancelled, it still waits for the clean-up."""
        tasks: list[asyncio.Task[T]] = []
        done = Future[asyncio.Task[T]]()

        def begin() -> None:
            tasks.append(self._loop.create_task(coroutine))
            tasks[0].add_done_callback(done.set_result)

        self._loop.call_soon_threadsafe(begin)
        finished = asyncio.wrap_future(done)
        try:
            return (await asyncio.shield(finished)).result()
        except asyncio.CancelledError:
            if cancellable:
                self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            await finished
            raise

    def close(self, cleanup: Coroutine[Any, Any, None] | None = None) -> None:
        """Cancels all tasks, runs any coroutine `cleanup`, and stops the loop."""

        async def shut_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if cleanup:
                await cleanup

        self.start(shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
