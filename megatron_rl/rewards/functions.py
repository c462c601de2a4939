"""Calls a user's reward function, and checks what it takes and what it returns."""

import inspect
import math
from contextlib import suppress
from typing import Any

from megatron_rl.data.files import Row
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import GraderError

_ONE_RESPONSE = "A reward function takes one response and its row, and returns one number"
# The parameters by which TRL and verl pass a batch. Given one response, such a function would loop over its letters.
_BATCHES = {"completions", "solution_strs"}


def check_function(name: str) -> None:
    """Loads the function, and raises if it does not take a response and a row."""
    function = plugins.load(name)
    signature = inspect.signature(function, follow_wrapped=False)  # A decorator may be what adapts it.
    with suppress(TypeError):
        signature.bind("", {}, **plugins.offered(function, tokens=list))
        if not _is_for_trl_or_verl(signature):
            return
    raise GraderError(
        f"it takes ({', '.join(signature.parameters)}). {_ONE_RESPONSE}. "
        "docs/guides/write-a-reward.md shows how to wrap one that was written for TRL or verl"
    )


def _is_for_trl_or_verl(signature: inspect.Signature) -> bool:
    """Whether the parameters that would get the response and the row are named for other things."""
    first, second, *_ = [*signature.parameters, "", ""]
    if second in ("solution_str", *_BATCHES):
        return True
    # A response may well be named `completions`. TRL's functions also take the data set's columns as keywords.
    takes_columns = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    return first == "completions" and second != "row" and takes_columns


def call_function(name: str, response: str, row: Row, tokens: list[str] | None) -> float | list[float]:
    """The function's reward: a number, or one number for each token. `tokens` is None if they are unknown."""

    def known_tokens() -> list[str]:
        if tokens is None:
            raise GraderError("it asks for tokens, which needs model.path")
        return tokens

    function = plugins.load(name)
    reward = _as_numbers(function(response, row, **plugins.offered(function, tokens=known_tokens)))
    if not isinstance(reward, list):
        return reward
    if _BATCHES & set(inspect.signature(function).parameters):
        fault = "as for a batch of responses"
    elif tokens is None:
        fault = "and a list needs model.path, to check that it has one reward for each token"
    elif len(reward) != len(tokens):
        fault = f"but a list needs one reward for each of the response's {len(tokens)} tokens"
    else:
        return reward
    raise GraderError(f"it returned a list of length {len(reward)}, {fault}. {_ONE_RESPONSE}")


def _as_numbers(reward: Any) -> float | list[float]:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        values = reward.tolist() if hasattr(reward, "tolist") else reward
        if not isinstance(values, list | tuple):
            if math.isfinite(values):
                return float(values)
        elif all(map(math.isfinite, values)):
            return [float(value) for value in values]
    raise GraderError(f"it returned {reward!r:.200}, which is not a finite number, nor a list of one for each token")
