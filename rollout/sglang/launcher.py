"""Runs a stock SGLang server, on GPUs or a CPU, for any model that the trainer supports.

python -m rollout.sglang.launcher --model-path MODEL --port 30000 [SGLang's other arguments]
"""

import argparse
import importlib.metadata
import json
import os
import signal
import sys
import threading
from typing import Any

from moe.errors import InputError
from rollout.sglang import SGLANG_VERSION
from rollout.sglang.arguments import command_line
from rollout.sglang.cpu import CPU_DEFAULTS, CPU_VARIABLE, adapt_to_cpu

LIFELINE_VARIABLE, SETTINGS_VARIABLE = "MEGATRON_RL_LIFELINE", "MEGATRON_RL_SERVER_SETTINGS"
VERSION_REFUSED, ARGUMENTS_REFUSED = 64, 65


def _end_with_owner(lifeline: int) -> None:
    """The pipe closes however the owner ends, SIGKILL included. The server's processes are one group."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _prepare_process(on_cpu: bool) -> None:
    if on_cpu:
        adapt_to_cpu()
    from transformers import AutoConfig, PreTrainedConfig

    # Neither transformers nor SGLang has Ling's config class. With this one, no checkpoint's code has to run.
    fields = {"model_type": "bailing_moe", "__module__": __name__}
    globals()["LingConfig"] = type("LingConfig", (PreTrainedConfig,), fields)
    AutoConfig.register("bailing_moe", globals()["LingConfig"], exist_ok=True)


def _command_line(settings: dict[str, Any], on_cpu: bool) -> list[str]:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    defaults = CPU_DEFAULTS if on_cpu else {}
    if settings:
        return command_line(parser, settings["fixed"], defaults | settings["defaults"], settings["extra"])
    from moe.folder import open_model
    from moe.precision import Precision
    from rollout.sglang.model import model_settings

    given = parser.parse_args()
    model, chunked = open_model(given.model_path), given.chunked_prefill_size is None or given.chunked_prefill_size > 0
    routes = {"enable_return_routed_experts": model.architecture.experts is not None and chunked}
    return [*command_line(parser, model_settings(model, Precision()), defaults | routes, {}), *sys.argv[1:]]


def main() -> None:
    if lifeline := os.environ.pop(LIFELINE_VARIABLE, None):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm sends it to all, and the run still wants its tokens.
        threading.Thread(target=_end_with_owner, args=[int(lifeline)], daemon=True).start()
    if (found := importlib.metadata.version("sglang")) != SGLANG_VERSION:
        print(f"SGLang {found} is installed, but the trainer needs {SGLANG_VERSION}", file=sys.stderr)
        sys.exit(VERSION_REFUSED)
    import torch

    on_cpu = torch.cuda.device_count() == 0
    _prepare_process(on_cpu)
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE, "{}"))
    try:
        words = _command_line(settings, on_cpu)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(ARGUMENTS_REFUSED)
    if settings.get("check_only"):
        return
    from sglang.launch_server import kill_process_tree, prepare_server_args, run_server

    try:
        run_server(prepare_server_args(words))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A process that SGLang spawned.
    _prepare_process(CPU_VARIABLE in os.environ)
