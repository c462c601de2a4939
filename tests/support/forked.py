"""Runs in processes of their own that start in a moment, since they are forked with the libraries imported."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from megatron_rl.cli import main
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import reporting_errors
from megatron_rl.workers.torchrun import INIT_METHOD_VARIABLE
from tests.support.harness import environment
from tests.support.network import enter_loopback

_CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


@contextmanager
def forked(job, ranks):
    """Each process calls `job(rank)`, with the variables that torchrun would give it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.forked_preload"])
    with tempfile.TemporaryDirectory() as meeting:
        processes = [context.Process(target=_rank, args=(job, rank, ranks, meeting)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()


def forked_ranks(config, ranks=1, victim=0, fate=None):
    """`fate` is (n, s): `victim` kills itself at its nth change to the run folder, or s seconds after its first."""
    return forked(partial(_train, config, victim, fate), ranks)


def exit_codes(launch, seconds=300):
    """When one rank fails, the others are killed."""
    with launch as processes:
        running = {each.sentinel: each for each in processes}
        while running and not any(each.exitcode for each in processes):
            ended = wait(list(running), seconds)
            assert ended, "waited in vain"
            for sentinel in ended:
                running.pop(sentinel).join()
    return {each.exitcode for each in processes}


def training_codes(config, ranks, **fate):
    return exit_codes(forked_ranks(config, ranks, **fate))


def forked_cli(*arguments, env=None, cwd="."):
    """A command in a process of its own, in a network that has nothing but loopback.

    The libraries are already imported, so use `harness.cli` for a variable that they read as they load.
    """
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "output"), Path(folder, "errors")
        variables = environment({"CUDA_VISIBLE_DEVICES": ""} | (env or {}))
        job = partial(_command, [*map(str, arguments)], variables, Path(cwd).resolve(), output, errors)
        [code] = exit_codes(forked(job, 1))
        return subprocess.CompletedProcess(arguments, code, output.read_text(), errors.read_text())


def _command(arguments, variables, cwd, output, errors, rank):
    for descriptor, path in ((1, output), (2, errors)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    enter_loopback()
    sys.argv = ["megatron-rl", *arguments]
    main()


def _rank(job, rank, ranks, meeting):
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update({"TORCHELASTIC_RUN_ID": "test", INIT_METHOD_VARIABLE: f"file://{meeting}/ranks"})
    job(rank)


def _train(config, victim, fate, rank):
    if fate and rank == victim:
        _meet(*fate, str(config.trainer.output_dir))
    with reporting_errors():
        train(config)


def _meet(count, seconds, folder):
    writes = []

    def watch(event, arguments):
        writing = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writing and str(arguments[0]).startswith(folder):
            writes.append(event)
            if len(writes) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            if seconds and len(writes) == 1:
                timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL])
                timer.daemon = True
                timer.start()

    sys.addaudithook(watch)
