"""The first steps of an SGLang server's start, which settle its arguments. Import it after `prepare_process`."""

import argparse
import traceback

from sglang.srt.server_args import ServerArgs, prepare_server_args

from moe.errors import InputError
from rollout.sglang.arguments import Arguments

REFUSALS = (InputError, ValueError, AssertionError, NotImplementedError)
"""How SGLang refuses a setting. Any other exception is a failure of SGLang, or of the machine."""


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return parser


def resolved(arguments: Arguments) -> ServerArgs:
    """With every default filled in for this machine."""
    arguments.check(new_parser())
    server_args = prepare_server_args(arguments.words())
    server_args.resolve_once()
    server_args.check_server_args()
    return server_args


def reason(error: BaseException) -> str:
    """In one line. A bare `assert` has no message, so its own text stands in."""
    if message := " ".join(str(error).split()):
        return message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"SGLang's {frame.name} failed at `{frame.line}`"
