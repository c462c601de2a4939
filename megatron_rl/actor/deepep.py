"""Imports DeepEP ahead of Megatron, which cannot do so by itself. The `flex` token dispatcher needs it."""

import importlib
import sys

from megatron_rl.utils.errors import ConfigError

_failure: str | None = None


def import_deepep() -> None:
    """Import DeepEP, or hide it. Its import asserts things about the machine, and Megatron catches only ImportError."""
    global _failure
    try:
        deep_ep = importlib.import_module("deep_ep")
        # DeepEP 2 has moved it from where Megatron looks.
        vars(importlib.import_module("deep_ep.utils")).setdefault("EventOverlap", deep_ep.EventOverlap)
    except Exception as error:
        _failure = f"{type(error).__name__}: {error}"
        sys.modules["deep_ep"] = None  # type: ignore[assignment]


def require_deepep(backend: str) -> None:
    remedy = "The default dispatcher, alltoall, needs no library"
    if _failure:
        raise ConfigError(
            "model.megatron.moe_token_dispatcher_type=flex needs DeepEP, "
            f"which cannot be imported ({_failure}). {remedy}"
        )
    if backend == "hybridep" and not hasattr(sys.modules["deep_ep"], "HybridEPBuffer"):
        raise ConfigError(
            f"model.megatron.moe_flex_dispatcher_backend=hybridep needs a build of DeepEP with HybridEP. {remedy}"
        )
