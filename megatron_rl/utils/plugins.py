"""Loads the user's own code, from FILE.py:NAME or MODULE:NAME."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.utils.errors import ConfigError, TrainingError

_importing: list[str] = []


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    module = _module(source)
    if not callable(found := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{source} has no function {name}. It defines: {', '.join(defined) or 'none'}")
    return found


def is_importing() -> bool:
    return bool(_importing)


def forget() -> None:
    """Files may have been edited since this process last ran them."""
    _module.cache_clear()


def call(reference: str, *arguments: Any, **extras: Callable[[], Any]) -> Any:
    function = load(reference)
    try:
        return function(*arguments, **offered(function, **extras))
    except Exception as error:
        raise TrainingError(f"{reference} raised {summary(error)}") from error


def offered(function: Callable[..., Any], **extras: Callable[[], Any]) -> dict[str, Any]:
    """Those of the optional arguments that the function names. So new ones can be offered, and break nobody's code."""
    names = inspect.signature(function).parameters
    return {name: make() for name, make in extras.items() if name in names}


@cache
def _module(source: str) -> ModuleType:
    return import_afresh(source)


def import_afresh(source: str) -> ModuleType:
    """A file runs again. A module is left to Python, which imports it once."""
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise ConfigError(f"there is no file {path}")
    _importing.append(source)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # So that it can import the files beside it.
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"importing {source} raised {summary(error)}") from error
    finally:
        _importing.pop()
    return module


def summary(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" (at {frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
