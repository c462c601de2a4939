"""Starts the product the ways tests need it."""

import importlib.util
import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pytest
import torch

from megatron_rl.actor.compat import import_megatron
from megatron_rl.algorithms.advantages import estimate_advantages
from megatron_rl.algorithms.weighting import into_mini_batches
from megatron_rl.batching.packs import build_packs
from megatron_rl.batching.rank_batches import split_over_ranks
from megatron_rl.cli import app
from megatron_rl.config import load_config, shipped_configs
from megatron_rl.config.cluster import ClusterConfig
from megatron_rl.config.data import DataConfig
from megatron_rl.data.problems import BadRow, read_problems
from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.devices import Device
from megatron_rl.runtime.hardware import Hardware, local_device
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.plan.plan import Plan
from megatron_rl.utils.errors import DataError, reporting_errors
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.opening import open_model
from moe.precision import Precision
from rollout.embedded import Decoder, EmbeddedEngine
from tests.support.references import stored_tensors

ROOT = Path(__file__).parents[2]
BASE_CONFIG = Path(__file__).parent / "tiny.yaml"
TRAIN = [sys.executable, "-m", "megatron_rl", "train"]
REWARDS = ROOT / "tests/support/toy_rewards.py"
EVERY_LOSS = {
    "algorithm.kl_coef": 0.3,
    "algorithm.entropy_coef": 0.2,
    "rollout.temperature": 0.7,
    "optimizer.name": "sgd",
    "optimizer.lr": 1.0,
    "optimizer.clip_grad": 0.5,
}
ROUTER_LOSSES = {"router.balance_coef": 2.0, "router.z_coef": 0.05}


def keep_transformers_from_fla():
    """Where flash-linear-attention is installed, transformers would hand it the references' CPU tensors."""
    if "fla" in sys.modules or not importlib.util.find_spec("fla"):
        return
    sys.modules["fla"] = None  # These modules look for it once, as they are imported.
    for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    del sys.modules["fla"]


keep_transformers_from_fla()


def as_overrides(settings):
    return [f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in settings.items()]


def configure(model, settings=None):
    return load_config(BASE_CONFIG, as_overrides({"model.path": model, **(settings or {})}))


def gpu_recipes():
    """The shipped configs that start SGLang."""
    names = sorted(shipped_configs())
    return [name for name in names if load_config(name, ["data.train=rows.jsonl"]).rollout.starts_servers]


def start_policy(config, workers=None):
    workers = workers or InProcess(Worker(config))
    model = open_model(config.model.path)
    return Policy(resolve_run_spec(config, model, workers.hardware()[0], workers.ranks), workers)


def embedded_engine(folder, dtype=torch.float32, precision=None, **options):
    model = open_model(folder)
    decoder = Decoder(model.architecture, local_device(), dtype, precision or Precision())
    return EmbeddedEngine(decoder, model.table, **options)


def pack_every_matrix(monkeypatch):
    """The embedded engine as it runs without a C compiler, on a model that is large enough for oneDNN's packing."""
    monkeypatch.setattr("moe.cpu_kernels.build.library", lambda: None)
    monkeypatch.setattr("rollout.embedded.weights.SMALLEST_PACKED", 1)


def compute_advantages(samples, algorithm, max_new_tokens=1, penalties=None, values=None):
    """A step's mini-batches, as `Policy.compute_advantages` makes them once it has run its forward passes."""
    advantages, returns = estimate_advantages(samples, algorithm, penalties, values)
    return into_mini_batches(samples, advantages, algorithm, max_new_tokens, values, returns)


def set_bucket_bytes(monkeypatch, nbytes):
    import_megatron(local_device())  # Or the patch would import it before it has been set up for a CPU.
    monkeypatch.setattr("megatron_rl.actor.weight_stream.BUCKET_BYTES", nbytes)


def make_packs(examples, rules):
    return [build_packs(share) for share in split_over_ranks(examples, rules)]


def planned(config, ranks):
    config = config.model_copy(update={"cluster": ClusterConfig(gpus_per_node=ranks)})
    cpu = Hardware.of(torch.device("cpu"))
    return Plan(config, open_model(config.model.path), Device("cpu", 16, 0), cpu, None).figures()


def problems_in(path, **settings):
    """Raises on a bad row."""
    config = DataConfig(train=str(path) if isinstance(path, Path) else path, **settings)
    problems = list(read_problems(config.train[0], config))
    for bad in (problem for problem in problems if isinstance(problem, BadRow)):
        raise DataError(bad.message)
    return problems


def command(*arguments):
    """A command in this process: its exit code, its output and its errors."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        with pytest.raises(SystemExit) as ending, reporting_errors():
            app([*map(str, arguments)])
        return subprocess.CompletedProcess(arguments, ending.value.code, output.getvalue(), errors.getvalue())


def scored(tmp_path, rows, *arguments, key="reward"):
    result = command("score", write_rows(tmp_path / "scored.jsonl", rows), *arguments)
    assert result.returncode == 0, result.stderr
    lines = [*map(json.loads, result.stdout.splitlines())]
    assert key != "reward" or not any("error" in line for line in lines), lines
    return [line[key] for line in lines] if key else lines


def snapshot(policy):
    return {name: tensor.cpu().clone() for bucket in policy.weights() for name, tensor in bucket}


def assert_same_weights(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(actual[name], tensor, atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}")  # noqa: B023


def assert_same_run(actual, expected):
    """Bit for bit, times aside."""
    assert_same_weights(stored_tensors(actual / "hf"), stored_tensors(expected / "hf"))
    for name in ("metrics.jsonl", "routers.jsonl"):
        assert without_times(read_rows(actual / name)) == without_times(read_rows(expected / name))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_times(metrics):
    return [{name: value for name, value in row.items() if not name.startswith(("time/", "perf/"))} for row in metrics]


def environment(changes=None):
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")]))
    # Runs in this process leave these behind.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    return inherited | {"PYTHON": sys.executable, "PYTHONPATH": path} | (changes or {})


def wait_until(happened, seconds=300, every=0.1):
    deadline = time.monotonic() + seconds
    while not happened():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)


def run(command, timeout=900, env=None, **options):
    """Run to the end. On a timeout, end the command and the processes that it started."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], env=environment(env), **pipes, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            parent = psutil.Process(process.pid)
            for member in [*parent.children(recursive=True), parent]:
                member.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def cli(*arguments, **options):
    return run([sys.executable, "-m", "megatron_rl", *arguments], **options)
