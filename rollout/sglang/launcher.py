"""Runs a stock SGLang server, on GPUs or a CPU, for any model that the trainer supports.

python -m rollout.sglang.launcher --model-path MODEL --port 30000 [SGLang's other arguments]
"""

import importlib.metadata
import json
import os
import signal
import sys
import threading
from urllib.parse import urlsplit

from moe.errors import InputError
from rollout.addresses import bypass_proxy
from rollout.sglang import SGLANG_VERSION
from rollout.sglang.arguments import Arguments
from rollout.sglang.cpu import CPU_DEFAULTS, CPU_VARIABLE, adapt_to_cpu
from rollout.sglang.environment import expose_cuda_runtime

LIFELINE_VARIABLE = "MEGATRON_RL_LIFELINE"
SETTINGS_VARIABLE = "MEGATRON_RL_SERVER_SETTINGS"
VERSION_REFUSED = 64
ARGUMENTS_REFUSED = 65


def _end_with_owner(lifeline: int) -> None:
    """The pipe closes however the owner ends, SIGKILL included. The server's processes are one group."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def raise_any_refusal(code: int, output: str) -> None:
    """From the exit code and the output of a process that has ended."""
    prefix = {ARGUMENTS_REFUSED: "rollout.server_args: ", VERSION_REFUSED: ""}.get(code)
    if prefix is not None:
        raise InputError(prefix + output.strip().splitlines()[-1])


def require_version() -> None:
    if (found := importlib.metadata.version("sglang")) != SGLANG_VERSION:
        print(f"SGLang {found} is installed, but the trainer needs {SGLANG_VERSION}", file=sys.stderr)
        sys.exit(VERSION_REFUSED)


def prepare_process(on_cpu: bool) -> None:
    if on_cpu:
        adapt_to_cpu()
    from transformers import AutoConfig, PreTrainedConfig

    # Neither transformers nor SGLang has Ling's config class. With this one, no checkpoint's code has to run.
    fields = {"model_type": "bailing_moe", "__module__": __name__}
    globals()["LingConfig"] = type("LingConfig", (PreTrainedConfig,), fields)
    AutoConfig.register("bailing_moe", globals()["LingConfig"], exist_ok=True)


def _own_command_line(on_cpu: bool) -> list[str]:
    """For a server that the user starts: the user's words, after what the model needs."""
    from moe.opening import open_model
    from moe.precision import Precision
    from rollout.sglang.model import model_settings
    from rollout.sglang.startup import new_parser

    given = new_parser().parse_args()
    model = open_model(given.model_path)
    fixed = model_settings(model, Precision())
    model.fetch_weights()
    chunked = given.chunked_prefill_size is None or given.chunked_prefill_size > 0
    routes = {"enable_return_routed_experts": model.architecture.experts is not None and chunked}
    return [*Arguments(fixed, CPU_DEFAULTS | routes if on_cpu else routes).words(), *sys.argv[1:]]


def main() -> None:
    if lifeline := os.environ.pop(LIFELINE_VARIABLE, None):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm sends it to all, and the run still wants its tokens.
        threading.Thread(target=_end_with_owner, args=[int(lifeline)], daemon=True).start()
    require_version()
    import torch

    on_cpu = torch.cuda.device_count() == 0
    prepare_process(on_cpu)
    from sglang.launch_server import kill_process_tree, prepare_server_args, run_server

    from rollout.sglang import startup

    try:
        if settings := os.environ.pop(SETTINGS_VARIABLE, None):
            server_args = startup.resolved(Arguments(**json.loads(settings)))
        else:
            server_args = prepare_server_args(_own_command_line(on_cpu))
    except startup.REFUSALS as error:
        print(startup.reason(error), file=sys.stderr)
        sys.exit(ARGUMENTS_REFUSED)
    bypass_proxy(str(urlsplit(server_args.url()).hostname))  # The server sends requests to itself, with its key.
    expose_cuda_runtime()
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A process that SGLang spawned.
    prepare_process(CPU_VARIABLE in os.environ)
