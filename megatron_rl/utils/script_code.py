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
    """Returns FILE.py:NAME or MODULE:NAME. Refuses code that would behave otherwise in another process."""
    name = getattr(code, "__qualname__", "")
    module = inspect.getmodule(code)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file() and getattr(module, name, None) is code):
        raise ConfigError(
            f"{name or code} runs in other processes, so it must be defined by name at the top level of a .py file"
        )
    source = module.__name__ if module.__package__ and module.__name__ != "__main__" else file
    reference = f"{source}:{name}"
    if not plugins.is_importing() and (changed := _changed_globals(name, module, source)):
        raise ConfigError(
            f"{name} uses {', '.join(changed)}, which a fresh import of {file} does not give the same value. "
            f"It runs in other processes, so set that at import, such as from an environment variable. If that is "
            f"meant, pass '{reference}' instead"
        )
    return reference


def _changed_globals(name: str, module: ModuleType, source: str) -> list[str]:
    """The globals that `name` reads and a fresh import would reset, such as those set under a main guard."""
    read = _globals_read(name, module) - _SET_BY_IMPORT
    used = {key: vars(module)[key] for key in read if _is_plain(vars(module)[key])}
    if not used or not source.endswith(".py"):
        return []
    fresh = vars(plugins.import_afresh(source))
    return sorted(key for key, value in used.items() if key not in fresh or not _is_same(fresh[key], value))


def _globals_read(name: str, module: ModuleType) -> set[str]:
    """The globals that `name` reads, directly or through the module's other functions and classes."""
    found = set[str]()
    pending = [name]
    while pending:
        key = pending.pop()
        if key in found or key not in vars(module):
            continue
        found.add(key)
        value = vars(module)[key]
        if getattr(value, "__module__", None) == module.__name__:
            members = vars(value).values() if inspect.isclass(value) else [value]
            for function in filter(inspect.isfunction, map(inspect.unwrap, members)):
                pending += _loaded_globals(function.__code__)
    return found


def _loaded_globals(code: CodeType) -> Iterator[str]:
    # inspect.getclosurevars misses what a generator expression reads, and symtable ties no lambda to its name.
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _loaded_globals(inner)


def _is_plain(value: object) -> bool:
    """Whether the value is simple data, which can be compared between two imports."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, Path)


def _is_same(fresh: object, value: object) -> bool:
    return _is_plain(fresh) and (fresh == value or repr(fresh) == repr(value))  # NaN is unequal to itself.
