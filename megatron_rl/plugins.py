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

from megatron_rl.errors import ConfigError, TrainingError

_importing: list[str] = []


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    module = _module(source)
    if not callable(found := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{source} has no function {name}. It defines: {', '.join(defined) or 'none'}")
    return found


def reference_to(code: Callable[..., Any]) -> str:
    """The text by which other processes can load a function or a class."""
    name, module = getattr(code, "__qualname__", ""), inspect.getmodule(code)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file() and getattr(module, name, None) is code):
        raise ConfigError(
            f"{name or code} runs in other processes, so it must be defined by name at the top level of a .py file"
        )
    return f"{module.__name__ if module.__package__ and module.__name__ != '__main__' else file}:{name}"


def refuse_while_importing() -> None:
    """A script that holds its own reward would otherwise train again in each process that loads it."""
    if _importing:
        raise ConfigError('it starts a run. Put that call under `if __name__ == "__main__":`')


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
