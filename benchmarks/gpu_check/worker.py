"""Runs one check in this process. The arguments are its function, its folder and any overrides."""

import importlib
import sys
import traceback
from pathlib import Path

from .context import CheckFailed, Context


def main() -> int:
    target, folder, *overrides = sys.argv[1:]
    module, function = target.split(":")
    context = Context(Path(folder), overrides)
    try:
        getattr(importlib.import_module(f".{module}", __package__), function)(context)
    except CheckFailed as failure:
        context.fail(str(failure))
    except Exception as error:
        traceback.print_exc()
        context.fail(f"{type(error).__name__}: {error}")
    return 1 if context.error else 0


if __name__ == "__main__":
    sys.exit(main())
