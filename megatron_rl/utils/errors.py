"""The trainer's errors. Commands print their messages without a traceback."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_rl.utils.escapes import printable
from moe.errors import EngineError, InputError


class ConfigError(InputError):
    """A setting is unknown, out of range, or does not fit the model or the machine."""


class DataError(InputError):
    """A prompt file or one of its rows cannot be used."""


class TrainingError(RuntimeError):
    """A run cannot go on. Commands exit with 1."""


class GraderError(Exception):
    """A grader could not tell whether a response is right."""


class RankLostError(TrainingError):
    """A worker has died or stopped answering, and its shard of the model is gone."""


class RoutesLostError(RankLostError):
    """A process that held responses' routes has died. The ranks themselves may be unharmed."""


class Stopped(BaseException):
    """A signal asked the run to stop. Commands exit with 128 plus its number."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends a command with the message and the exit code of an error that is meant for the user."""
    try:
        yield
    except (InputError, TrainingError, EngineError) as error:
        _print_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Stopped as stop:
        sys.exit(128 + stop.signal)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        _print_error(error)
        sys.exit(1)


def _print_error(error: Exception) -> None:
    for line in printable(str(error)).splitlines():
        print(f"Error: {line}", file=sys.stderr)
