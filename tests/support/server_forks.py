"""Real SGLang servers on a CPU that start in a moment, since they are forked from a process with SGLang imported."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

from rollout.addresses import LOOPBACK, is_listening, url_of
from rollout.sglang import launcher
from rollout.sglang.arguments import Arguments
from rollout.sglang.environment import server_environment
from rollout.sglang.ports import with_address


@contextmanager
def server_forks(class_names, scratch):
    """Gives `start(arguments)`, a context manager for a server's URL. The servers know only these model classes.

    `arguments` are a run's Arguments, or the words that a user would give the launcher.
    """
    # These are imported here so that the servers' parent, which runs this module, does not import the trainer.
    from megatron_rl.workers.host import use_interface_of
    from tests.support.engines import answers
    from tests.support.harness import ROOT, wait_until

    use_interface_of(LOOPBACK)
    numbers = count()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    environment = server_environment(Arguments({}), LOOPBACK, (), 1, scratch)
    # SGLang admits a request if the cache has room for this many new tokens. With its 4,096, none would be retracted.
    environment["SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION"] = "8"

    @contextmanager
    def process(settings):
        log = scratch / f"{next(numbers)}.log"
        log.touch()
        print(json.dumps([settings, str(log)]), file=parent.stdin, flush=True)
        pid = int(parent.stdout.readline())
        try:
            yield pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            print(log.read_text()[-2500:], file=sys.stderr)

    @contextmanager
    def start(arguments):
        is_a_runs = isinstance(arguments, Arguments)
        first = with_address(arguments if is_a_runs else Arguments({}), LOOPBACK)
        url = url_of(LOOPBACK, first.fixed["port"])
        parts = [asdict(first) if is_a_runs else arguments + first.words()]
        for node in range(1, first.fixed.get("nnodes", 1)):
            parts.append(asdict(with_address(arguments.with_fixed(node_rank=node), LOOPBACK, url)))
        with ExitStack() as cleanup:
            pids = [cleanup.enter_context(process(parts[0]))]
            if len(parts) > 1:  # The harder order: later parts find that the first one already listens on this host.
                wait_until(lambda: is_listening(LOOPBACK, first.fixed["port"] + 2))  # SGLang's port_base.
                pids += [cleanup.enter_context(process(part)) for part in parts[1:]]
            wait_until(lambda: answers(url) or not all(Path(f"/proc/{pid}").exists() for pid in pids))
            assert answers(url)
            yield url

    with subprocess.Popen([sys.executable, "-m", __name__, *class_names], env=environment, **options) as parent:
        yield start


def _serve(settings, log, parent_pipe):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=launcher._exit_with_parent, args=[parent_pipe], daemon=True).start()
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if isinstance(settings, list):
        sys.argv[1:] = settings
    else:
        os.environ[launcher.SETTINGS_VARIABLE] = json.dumps(settings)
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{log}.ranks"
    if not isinstance(settings, list) and "nnodes" in settings["fixed"]:
        del os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]
    launcher.serve(on_cpu=True)


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    launcher.prepare_process(on_cpu=True)
    from rollout.sglang import dry_start
    from tests.support.delta_stand_ins import prefer_plain_paths, stand_in_for_delta_kernels

    stand_in_for_delta_kernels()
    dry_start.import_models(sys.argv[1:])
    prefer_plain_paths()
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()  # Or a child's first collection copies every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    child_end, own_end = os.pipe()
    for line in sys.stdin:
        pid = os.fork()
        if not pid:
            os.close(own_end)
            _serve(*json.loads(line), child_end)
            return
        print(pid, file=replies, flush=True)


if __name__ == "__main__":
    main()
