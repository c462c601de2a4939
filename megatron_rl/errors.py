"""The trainer's errors. Commands print their messages without a traceback."""

from moe.errors import InputError


class ConfigError(InputError):
    """A setting is unknown, out of range, or does not fit the model or the machine."""


class DataError(InputError):
    """A prompt file or one of its rows cannot be used."""


class TrainingError(RuntimeError):
    """A run cannot go on. Commands exit with 1."""


class GraderError(Exception):
    """A grader could not tell whether a response is right."""


class RankLostError(TrainingError):
    """A worker has died or stopped answering, and its share of the model is gone."""


class RoutesLostError(RankLostError):
    """A process that held responses' routes has died. The ranks may be well."""


class Stopped(BaseException):
    """A signal asked the run to stop. Commands exit with 128 plus its number."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
