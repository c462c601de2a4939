"""Standard output as a log, whose failure must not end a run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.utils.escapes import printable


class LogStream:
    """Wraps a stream, and drops what cannot be written: its disk may be full, or its terminal or pipe gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def finish(self) -> None:
        """Writes what is still buffered, or drops it. Python would try again as it exits, and then exit with 120."""
        try:
            self._stream.flush()
        except OSError:
            descriptor = self._stream.fileno()
            with os.fdopen(os.dup(descriptor), "wb") as original, Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
                self._stream.flush()
                os.dup2(original.fileno(), descriptor)


class PrintableStream(LogStream):
    """A log for a user's code, which may print a row or a response with any characters in it."""

    def write(self, text: str) -> int:
        super().write(printable(text))
        return len(text)
