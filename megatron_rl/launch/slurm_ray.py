"""Runs on each node of a Slurm job that uses Ray.

Node 0 starts the Ray head and runs the driver. The other nodes join it, and exit when it does.

srun --ntasks-per-node=1 python -m megatron_rl.launch.slurm_ray [--doctor] CONFIG [key=value ...]

Ray's own process imports this module again, so whatever loads torch is imported where it is used.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing import resource_tracker

from megatron_rl.config import Config, load_config
from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.errors import TrainingError, reporting_errors
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.signals import children_outlast_stop_signals, ignore_slurms_warning
from megatron_rl.workers.ray_cluster import connect_to_ray, require_ray, without_api_server
from rollout.addresses import address_towards, is_listening

_OBJECT_STORE_FRACTION = 0.2


def allocation_arguments() -> list[str]:
    """The `ray start` arguments for what Slurm has granted. By default Ray would count the whole machine."""
    from megatron_rl.runtime.hardware import visible_gpus

    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    arguments = [f"--num-cpus={min(usable_cores(), cpus)}", f"--num-gpus={len(visible_gpus())}"]
    mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpus
    memory = mib * 2**20
    if memory:
        store = int(_OBJECT_STORE_FRACTION * memory)
        arguments += [f"--object-store-memory={store}", f"--memory={memory - store}"]
    return arguments


def _start_ray(arguments: list[str]) -> None:
    end_with_parent()  # This process outlasts SIGTERM, which may end a driver that has not begun to train.
    from ray.scripts.scripts import start

    with reporting_errors(), without_api_server():
        start.main(["--block", "--log-style=record", *arguments])


def _drive(config: Config, is_doctor: bool) -> None:
    from megatron_rl.tools.doctor.checks import run_checks
    from megatron_rl.trainer.job import train

    job = run_checks if is_doctor else train
    job(config.with_values("launcher", name="ray"))


def _run_on_node(config: Config, is_doctor: bool) -> None:
    require_ray()
    ignore_slurms_warning()
    head = socket.gethostbyname(os.environ["MASTER_ADDR"])
    port = int(os.environ["MASTER_PORT"])
    is_head = os.environ["SLURM_NODEID"] == "0"
    deadline = time.monotonic() + config.parallel.timeout_seconds
    role = ["--head", f"--port={port}", "--include-dashboard=false"] if is_head else [f"--address={head}:{port}"]
    # Ray's fixed default ports would collide with another job's on a shared node.
    ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    arguments = [*role, *ports, f"--node-ip-address={address_towards(head)}", *allocation_arguments()]
    node = multiprocessing.get_context("spawn").Process(target=_start_ray, args=[arguments])

    def wait_for(what: str, condition: Callable[[], bool]) -> None:
        while not condition():
            if node.exitcode is not None or time.monotonic() > deadline:
                raise TrainingError(f"gave up waiting for {what}: Ray stopped, or parallel.timeout_seconds passed")
            time.sleep(1)

    if not is_head:
        wait_for(f"the Ray head at {head}:{port}", lambda: is_listening(head, port))
    resource_tracker.ensure_running()  # In early releases of Python 3.12, its start unblocks SIGTERM.
    with children_outlast_stop_signals():
        node.start()
    try:
        if is_head:
            # Outside its training loop the driver has nothing to save, so the warning should end it.
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            wait_for("the Ray head", lambda: is_listening(head, port))
            wait_for("all nodes to join Ray", lambda: _count_nodes(f"{head}:{port}") >= int(os.environ["SLURM_NNODES"]))
            _drive(config, is_doctor)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The driver needs this node's ranks to save.
            while is_listening(head, port):
                time.sleep(1)
    finally:
        node.kill()  # Ray's processes end with it.
        node.join()


def _count_nodes(address: str) -> int:
    """Counts the live nodes of a Ray cluster, and makes it the one that this process connects to from now on."""
    import ray

    os.environ["RAY_ADDRESS"] = address
    connect_to_ray(address)
    try:
        return sum(node["Alive"] for node in ray.nodes())
    finally:
        ray.shutdown()


if __name__ == "__main__":
    with reporting_errors():
        source, *overrides = (word for word in sys.argv[1:] if word != "--doctor")
        _run_on_node(load_config(source, overrides), "--doctor" in sys.argv)
