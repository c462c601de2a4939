"""The first steps of an SGLang server's startup, which resolve its arguments. Import it after `prepare_process`."""

import argparse
import traceback

from sglang.srt.server_args import ServerArgs, prepare_server_args

from moe.errors import InputError
from rollout.sglang.arguments import Arguments

SETTING_ERRORS = (InputError, ValueError, AssertionError, NotImplementedError)
"""The exceptions with which SGLang rejects a setting. Any other is a failure of SGLang or of the machine."""


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return parser


def resolve_arguments(arguments: Arguments) -> ServerArgs:
    """Checks the arguments, and fills in every default as SGLang chooses it for this machine."""
    arguments.check(new_parser())
    server_args = prepare_server_args(arguments.words())
    server_args.resolve_once()
    server_args.check_server_args()
    return server_args


def error_message(error: BaseException) -> str:
    """An error's message on one line. A bare `assert` has no message, so its source line is used."""
    if message := " ".join(str(error).split()):
        return message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"SGLang's {frame.name} failed at `{frame.line}`"
