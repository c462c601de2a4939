"""Turns settings into SGLang's command line, and checks the user's against SGLang's own parser."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from moe.errors import InputError, nearest

# These would break the weight sync, or change what a request means.
_UNSUPPORTED = frozenset(
    {
        "admin_api_key",
        "base_gpu_id",
        "config",
        "dist_init_addr",
        "dp_size",
        "gpu_id_step",
        "load_format",
        "nnodes",
        "node_rank",
        "pp_size",
        "preferred_sampling_params",
    }
)


def command_line(
    parser: argparse.ArgumentParser, fixed: Mapping[str, Any], defaults: Mapping[str, Any], extra: Mapping[str, Any]
) -> list[str]:
    """The user's `extra` settings may replace `defaults`, but not `fixed` ones."""
    actions = {_key(flag): action for action in parser._actions for flag in action.option_strings if flag[1] == "-"}
    del actions["help"]
    chosen = {actions[key].dest: _words(actions[key], key, value) for key, value in {**defaults, **fixed}.items()}
    reserved = _UNSUPPORTED | {actions[key].dest for key in fixed}
    for name, value in extra.items():
        action = actions.get(_key(name))
        if action is None:
            raise InputError(f"SGLang has no argument {name}. The nearest is {nearest(_key(name), actions)}")
        if action.dest in reserved:
            raise InputError(f"{name} cannot be passed through: the trainer sets it, or depends on its default")
        chosen[action.dest] = _words(action, name, value)
    words = [word for each in chosen.values() for word in each]
    parser.exit_on_error = False
    try:
        parser.parse_args(words)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    return words


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _words(action: argparse.Action, name: str, value: Any) -> list[str]:
    flag = "--" + _key(name).replace("_", "-")
    flag = flag if flag in action.option_strings else action.option_strings[0]
    if value is None:
        return []
    if action.nargs == 0:
        try:
            on = TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise InputError(f"{name} is a switch, so it should be true or false, not {value!r}") from None
        negative = isinstance(action, argparse.BooleanOptionalAction)
        return [flag] if on else [f"--no-{flag[2:]}"] * negative
    if isinstance(value, list):
        if any(str(each).startswith("--") for each in value):
            raise InputError(f"{name} holds another argument. Give each a key of its own")
        return [flag, *map(str, value)]
    return [f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"]
