"""The steps of an SGLang server's start that can refuse its arguments. Import it only in a process of SGLang's own."""

import argparse
import traceback
from typing import Any
from unittest import mock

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


def import_modules() -> None:
    import sglang.srt.model_executor.runner_backend.utils  # noqa: F401


def rehearse(arguments: Arguments) -> dict[str, Any]:
    """Go through a server's start without weights or kernels. Returns the settings that it would run with."""
    from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend, resolve_prefill_backend
    from sglang.srt.runtime_context import SpawnRanks, get_exec, get_parallel, publish

    server_args = resolved(arguments)
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    graphs = get_exec().graph.cuda_graph_config
    runner = mock.MagicMock()
    with get_parallel().override(tp_group=mock.MagicMock()):
        if graphs.decode.backend != "disabled":
            resolve_decode_backend(runner)
        if graphs.prefill.backend != "disabled":
            resolve_prefill_backend(runner)
    return server_args.resolved_dict()
