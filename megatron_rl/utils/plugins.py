"""Loads the user's own code, from FILE.py:NAME or MODULE:NAME."""

import importlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.utils.errors import ConfigError, TrainingError

_importing: list[str] = []


def load(reference: str) -> Any:
    """The function or class that FILE.py:NAME or MODULE:NAME refers to."""
    source, _, name = reference.rpartition(":")
    module = _module(source)
    found = getattr(module, name, None)
    if not callable(found):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{source} has no function {name}. It defines: {', '.join(defined) or 'none'}")
    return found


def is_importing() -> bool:
    """Whether a user's file is being imported right now."""
    return bool(_importing)


def forget() -> None:
    """Drops the loaded files, which may have been edited since this process last ran them."""
    _module.cache_clear()


def call(reference: str, *arguments: Any, **extras: Callable[[], Any]) -> Any:
    """Calls a user's function, with those of `extras` that it names. Whatever it raises becomes a `TrainingError`."""
    function = load(reference)
    try:
        return function(*arguments, **offered(function, **extras))
    except Exception as error:
        raise TrainingError(f"{reference} raised {summary(error)}") from error


def offered(function: Callable[..., Any], **extras: Callable[[], Any]) -> dict[str, Any]:
    """Computes the optional arguments that `function` names. Offering a new one therefore breaks nobody's code."""
    names = inspect.signature(function).parameters
    return {name: make() for name, make in extras.items() if name in names}


@cache
def _module(source: str) -> ModuleType:
    return import_afresh(source)


def import_afresh(source: str) -> ModuleType:
    """Runs a file again, or imports a module, which Python does only once."""
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise ConfigError(f"there is no file {path}")
    _importing.append(source)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import the files beside it.
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"importing {source} raised {summary(error)}") from error
    finally:
        _importing.pop()
    return module


def summary(error: BaseException) -> str:
    """One line with an error's type, its message and the last line that ran of the user's code, or else of any."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if _is_users(frame.filename)), frames[-1])
    place = "" if isinstance(error, SyntaxError) else f" (at {frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"


def _is_users(filename: str) -> bool:
    """Whether a traceback's file is neither Python's own, nor an installed package's, nor the trainer's."""
    path = Path(filename)
    # Frozen modules and compiled extensions name files that do not exist.
    if not path.is_file() or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    ours = [Path(__file__).parents[2] / package for package in ("megatron_rl", "rollout", "moe")]
    return not any(path.is_relative_to(folder) for folder in (Path(sysconfig.get_path("stdlib")), *ours))
