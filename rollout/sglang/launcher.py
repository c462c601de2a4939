"""Runs a stock SGLang server, on GPUs or a CPU, for any model that the trainer supports.

python -m rollout.sglang.launcher --model-path MODEL --port 30000 [--fp8-rollouts] [SGLang's other arguments]
"""

import ctypes
import importlib.metadata
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import resource_tracker
from typing import Any
from urllib.parse import urlsplit

from moe.errors import InputError
from rollout.addresses import bypass_proxy
from rollout.sglang import SGLANG_VERSION
from rollout.sglang.arguments import Arguments
from rollout.sglang.corrections import build_corrected
from rollout.sglang.cpu import CPU_DEFAULTS, CPU_VARIABLE, adapt_to_cpu, spare_idle_cores
from rollout.sglang.environment import expose_cuda_runtime

PARENT_PIPE_VARIABLE = "MEGATRON_RL_LIFELINE"
"""The file descriptor of a pipe whose other end the trainer's process holds."""
SETTINGS_VARIABLE = "MEGATRON_RL_SERVER_SETTINGS"
"""The server's Arguments as JSON, when the trainer starts it."""
FP8_FLAG = "--fp8-rollouts"
"""For a run with `rollout.quantization=fp8`. SGLang's own `--quantization fp8` has other scales, and takes no sync."""
_EXIT_WRONG_VERSION = 64
_EXIT_BAD_ARGUMENTS = 65
_PR_SET_PDEATHSIG = 1


def _exit_with_parent(parent_pipe: int) -> None:
    """Kills the server's process group when the pipe closes, which it does however the parent ends, even by SIGKILL."""
    if sys.platform == "linux":  # A stopped server must wake to see that.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    os.read(parent_pipe, 1)
    os.killpg(0, signal.SIGKILL)


def raise_if_refused(code: int, output: str) -> None:
    """Raises InputError if a process's exit code says that SGLang's version or its arguments were wrong."""
    if code in (_EXIT_WRONG_VERSION, _EXIT_BAD_ARGUMENTS):
        prefix = "rollout.server_args: " if code == _EXIT_BAD_ARGUMENTS else ""
        raise InputError(prefix + output.strip().splitlines()[-1])


def require_version() -> None:
    found = importlib.metadata.version("sglang")
    if found != SGLANG_VERSION:
        print(f"SGLang {found} is installed, but the trainer needs {SGLANG_VERSION}", file=sys.stderr)
        sys.exit(_EXIT_WRONG_VERSION)


def prepare_process(on_cpu: bool) -> None:
    """Sets up one of the server's processes. Call it before SGLang is imported."""
    if on_cpu:
        adapt_to_cpu()
    from sglang.srt.model_loader import loader
    from transformers import AutoConfig, PreTrainedConfig

    from rollout.sglang.deltas import build_with_deltas

    loader._initialize_model = partial(build_with_deltas, partial(_build_in_scheduler, loader._initialize_model))
    # Neither transformers nor SGLang has Ling's config class. With this one, no checkpoint's code has to run.
    # It is a global of this module so that it can be pickled.
    fields = {"model_type": "bailing_moe", "__module__": __name__}
    globals()["LingConfig"] = type("LingConfig", (PreTrainedConfig,), fields)
    AutoConfig.register("bailing_moe", globals()["LingConfig"], exist_ok=True)


def _build_in_scheduler(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the function with which SGLang builds a model, since a rank's place is known by then."""
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.utils import set_random_seed

    if replica := get_parallel().attn_dp_rank:
        from sglang.srt.managers import scheduler

        # SGLang gives all attention replicas one seed, so those that share a group would sample the same responses.
        scheduler.set_random_seed = lambda seed: set_random_seed(seed + replica)
    return build_corrected(build, *args, **kwargs)


def _standalone_command_line(on_cpu: bool) -> list[str]:
    """For a server that the user starts: the arguments that the model needs, followed by the user's own."""
    import torch

    from moe.opening import open_model
    from moe.precision import Precision
    from rollout.sglang.fp8 import Fp8Layout, kernel_defaults
    from rollout.sglang.model import (
        RANDOM_WEIGHTS,
        model_defaults,
        model_settings,
        reads_weight_files,
        replica_defaults,
        require_startable,
    )
    from rollout.sglang.startup import new_parser

    words = [word for word in sys.argv[1:] if word != FP8_FLAG]
    in_fp8 = FP8_FLAG in sys.argv
    given = new_parser().parse_args(words)
    model = open_model(given.model_path)
    fixed = model_settings(model, Precision())
    require_startable(model, not on_cpu, given.tp_size, given.ep_size, given.attn_dp_size)
    if in_fp8:
        layout = Fp8Layout(model, given.tp_size, given.ep_size, given.attn_dp_size)
        layout.require_servable()
        fixed = layout.settings(fixed)
        print("This server has random FP8 weights until a run sends it the model's.", file=sys.stderr)
    elif not reads_weight_files(model):
        fixed |= RANDOM_WEIGHTS
        print(
            f"{model.source} is quantised, or stored under names that SGLang may skip. "
            "So this server starts unquantised, and has random weights until a run sends it the model's.",
            file=sys.stderr,
        )
    chunked = given.chunked_prefill_size is None or given.chunked_prefill_size > 0
    routes = {"enable_return_routed_experts": model.architecture.experts is not None and chunked}
    defaults = (CPU_DEFAULTS if on_cpu else {}) | routes | model_defaults(model, not on_cpu)
    if given.attn_dp_size > 1:
        defaults |= replica_defaults(model, not on_cpu)
    if model.is_quantized:
        defaults["dtype"] = "bfloat16"  # gpt-oss's config names no type, for which SGLang would take fp16.
    if in_fp8 and not on_cpu:
        defaults |= kernel_defaults(torch.cuda.get_device_capability()) | {"dtype": "bfloat16"}
    return Arguments(fixed, defaults).words() + words


def main() -> None:
    if parent_pipe := os.environ.pop(PARENT_PIPE_VARIABLE, None):
        # Slurm sends its time-limit warning to every process, and the run still needs this server's tokens to save.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        # So does scancel its SIGTERM. SGLang sets handlers for that, so it is blocked, before any thread starts.
        resource_tracker.ensure_running()  # In early releases of Python 3.12, its start unblocks SIGTERM.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_with_parent, args=[int(parent_pipe)], daemon=True).start()
    require_version()
    import torch

    on_cpu = torch.cuda.device_count() == 0
    prepare_process(on_cpu)
    serve(on_cpu)


def serve(on_cpu: bool) -> None:
    """Runs the server, in a process that has been prepared."""
    from sglang.launch_server import kill_process_tree, prepare_server_args, run_server

    from rollout.sglang import startup

    try:
        if settings := os.environ.pop(SETTINGS_VARIABLE, None):
            server_args = startup.resolve_arguments(Arguments(**json.loads(settings)))
        else:
            server_args = prepare_server_args(_standalone_command_line(on_cpu))
    except startup.SETTING_ERRORS as error:
        print(startup.error_message(error), file=sys.stderr)
        sys.exit(_EXIT_BAD_ARGUMENTS)
    bypass_proxy(str(urlsplit(server_args.url()).hostname))  # The server sends requests to itself, with its key.
    expose_cuda_runtime()
    if on_cpu and server_args.attn_dp_size > 1:
        spare_idle_cores()
    if server_args.node_rank:
        _skip_port_checks()
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _skip_port_checks() -> None:
    """SGLang makes a server's later parts wait for the first part's ports to be free. On one host they are not."""
    from sglang.srt import server_args

    server_args.wait_port_available = lambda *_: True


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A process that SGLang spawned.
    prepare_process(CPU_VARIABLE in os.environ)
