"""The trainer's errors. Commands print their messages without a traceback."""

from moe.errors import InputError


class ConfigError(InputError):
    """A setting is unknown, out of range, or does not fit the model or the machine."""


class DataError(InputError):
    """A prompt file or one of its rows cannot be used."""


class TrainingError(RuntimeError):
    """A run cannot go on. Commands exit with 1."""
