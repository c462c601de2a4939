"""Turns a script's function or class into the text by which other processes load it."""

import dis
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from megatron_rl.utils import plugins
from megatron_rl.utils.errors import ConfigError

_SET_BY_IMPORT = {"__name__", "__file__", "__package__", "__spec__", "__cached__"}


def reference_to(code: Callable[..., Any]) -> str:
    name = getattr(code, "__qualname__", "")
    module = inspect.getmodule(code)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file() and getattr(module, name, None) is code):
        raise ConfigError(
            f"{name or code} runs in other processes, so it must be defined by name at the top level of a .py file"
        )
    reference = f"{module.__name__ if module.__package__ and module.__name__ != '__main__' else file}:{name}"
    if not plugins.is_importing() and (lost := _lost_settings(name, module, reference.rpartition(":")[0])):
        raise ConfigError(
            f"{name} uses {', '.join(lost)}, which a fresh import of {file} does not give the same value. It runs in "
            f"other processes, so set that at import, such as from an environment variable. If that is meant, pass "
            f"'{reference}' instead"
        )
    return reference


def _lost_settings(name: str, module: ModuleType, source: str) -> list[str]:
    """A value set under the main guard, or by a sweep, would silently be back at its default."""
    read = _globals_read(name, module) - _SET_BY_IMPORT
    used = {key: vars(module)[key] for key in read if _is_plain(vars(module)[key])}
    if not used or not source.endswith(".py"):
        return []
    fresh = vars(plugins.import_afresh(source))
    return sorted(key for key, value in used.items() if key not in fresh or not _is_same(fresh[key], value))


def _globals_read(name: str, module: ModuleType) -> set[str]:
    """Also by the module's functions and classes that it uses."""
    found = set[str]()
    waiting = [name]
    while waiting:
        if (key := waiting.pop()) in found or key not in vars(module):
            continue
        found.add(key)
        if getattr(value := vars(module)[key], "__module__", None) == module.__name__:
            members = vars(value).values() if inspect.isclass(value) else [value]
            for function in filter(inspect.isfunction, map(inspect.unwrap, members)):
                waiting += _names(function.__code__)
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, Path)


def _is_same(fresh: object, value: object) -> bool:
    return _is_plain(fresh) and (fresh == value or repr(fresh) == repr(value))  # NaN is unequal to itself.
