"""One node's share of a Ray job under Slurm. Node 0 heads the cluster and drives; the others leave when it does.

srun --ntasks-per-node=1 python -m megatron_rl.launch.slurm_ray [--doctor] CONFIG [key=value ...]
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from megatron_rl.config import Config, load_config
from megatron_rl.runtime.hardware import visible_gpus
from megatron_rl.tools.doctor.checks import run_checks
from megatron_rl.trainer.job import train
from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.errors import TrainingError, reporting_errors
from megatron_rl.workers.ray_cluster import connect_to_ray, require_ray, without_api_server
from rollout.addresses import address_towards

_OBJECT_STORE_SHARE = 0.2
_STOP_SECONDS = 60


def allocation_arguments() -> list[str]:
    """Left alone, Ray counts the whole machine, of which Slurm may have granted a part."""
    cores = min(usable_cores(), int(os.environ["SLURM_CPUS_ON_NODE"]))
    arguments = [f"--num-cpus={cores}", f"--num-gpus={len(visible_gpus())}"]
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ["SLURM_CPUS_ON_NODE"])
    if granted := (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) << 20:
        store = int(_OBJECT_STORE_SHARE * granted)
        arguments += [f"--object-store-memory={store}", f"--memory={granted - store}"]
    return arguments


def _run_node(arguments: list[str]) -> None:
    from ray.scripts.scripts import start

    with without_api_server():
        start.main(["--block", "--log-style=record", *arguments])


def _take_part(config: Config, job: Callable[[Config], None]) -> None:
    require_ray()
    # Slurm sends it to every process. Ray's inherit this, and so outlast the save that the driver then makes.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    os.environ.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")  # A node would wait for a head that has left.
    head = socket.gethostbyname(os.environ["MASTER_ADDR"])
    port = int(os.environ["MASTER_PORT"])
    leads = os.environ["SLURM_NODEID"] == "0"
    deadline = time.monotonic() + config.parallel.timeout_seconds
    role = ["--head", f"--port={port}", "--include-dashboard=false"] if leads else [f"--address={head}:{port}"]
    # Ray's fixed default ports would collide with another job's on a shared node.
    ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    arguments = [*role, *ports, f"--node-ip-address={address_towards(head)}", *allocation_arguments()]
    node = multiprocessing.get_context("spawn").Process(target=_run_node, args=[arguments])

    def wait_for(what: str, happened: Callable[[], bool]) -> None:
        while not happened():
            if node.exitcode is not None or time.monotonic() > deadline:
                raise TrainingError(f"gave up waiting for {what}: Ray stopped, or parallel.timeout_seconds passed")
            time.sleep(1)

    if not leads:
        wait_for(f"the Ray head at {head}:{port}", lambda: _is_open(head, port))
    node.start()
    if leads:  # Outside its training loop the driver has nothing to save, and must not sit out the warning.
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    try:
        if leads:
            wait_for("the Ray head", lambda: _is_open(head, port))
            wait_for("all nodes to join Ray", lambda: _joined(f"{head}:{port}") >= int(os.environ["SLURM_NNODES"]))
            job(config.model_copy(update={"launcher": config.launcher.model_copy(update={"name": "ray"})}))
        while not leads and _is_open(head, port):
            time.sleep(1)
    finally:
        node.terminate()
        node.join(_STOP_SECONDS)
        node.kill()


def _joined(address: str) -> int:
    import ray

    os.environ["RAY_ADDRESS"] = address
    connect_to_ray(address)
    try:
        return sum(node["Alive"] for node in ray.nodes())
    finally:
        ray.shutdown()


def _is_open(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=60).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    with reporting_errors():
        source, *overrides = (word for word in sys.argv[1:] if word != "--doctor")
        _take_part(load_config(source, overrides), run_checks if "--doctor" in sys.argv else train)
