"""Runs on Ray with the embedded engine. test_sglang_runs.py adds SGLang, and test_slurm.py an existing cluster."""

import re
import signal
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from megatron_rl.checkpoints.store import open_checkpoint
from megatron_rl.trainer import job
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import RankLostError
from megatron_rl.workers.start import start_workers
from tests.support.faulty_objectives import FLAG_VARIABLE
from tests.support.forked import forked_cli
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    ROOT,
    as_overrides,
    assert_same_weights,
    configure,
    read_rows,
    run,
    wait_until,
    write_rows,
)
from tests.support.network import on_loopback
from tests.support.references import stored_tensors
from tests.support.tool_models import AGENTS

pytestmark = pytest.mark.long

FAULTS = ROOT / "tests/support/faults.py"
OBJECTIVES = ROOT / "tests/support/faulty_objectives.py"
SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "trainer.steps": 5, "trainer.save_every": 2}


@pytest.fixture
def on_ray(tiny_model, settings, tmp_path):
    def launch(changes):
        overrides = as_overrides(settings | {"model.path": tiny_model("ling_2"), "launcher.name": "ray"} | changes)
        return forked_cli("train", BASE_CONFIG, *overrides, env={FLAG_VARIABLE: str(tmp_path / "flag")})

    return launch


def has_ended(flag):
    """Of the process whose id is in this file."""
    try:
        return psutil.Process(int(flag.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ({"reward.name": f"{REWARDS}:kills_a_ray_rank_once"}, "died"),
        pytest.param(
            {"reward.name": f"{FAULTS}:freezes_a_ray_rank_once", "parallel.timeout_seconds": 30},
            "did not answer within parallel.timeout_seconds=30",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["death", "hang"],
)
def test_ray_ranks_survive_a_fault_and_train_as_one_rank_does(on_ray, tiny_model, settings, tmp_path, fault, warning):
    result = on_ray(SGD | {"launcher.workers": 2, "parallel.tp": 2} | fault)
    assert result.returncode == 0, result.stderr
    assert re.search(rf"Warning: rank \d {warning}.*Restarting all ranks.*Resuming after step 2", result.stdout, re.S)
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4, 5]
    train(configure(tiny_model("ling_2"), settings | SGD | {"trainer.output_dir": tmp_path / "one"}))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "one/hf"), 1e-5)
    if warning != "died":
        assert has_ended(tmp_path / "flag")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"launcher.workers": 2, "parallel": {"tp": 2, "timeout_seconds": 30}}, "lost another rank: .*Timed out"),
        ({"trainer.timeout_seconds": 60}, "did not answer within trainer.timeout_seconds=60"),
    ],
    ids=["its-peer-waits", "alone"],
)
def test_a_ray_rank_that_hangs_inside_an_update_is_replaced(on_ray, trained, tmp_path, changes, warning):
    result = on_ray(SGD | changes | {"algorithm.objective": f"{OBJECTIVES}:freezes_the_last_rank_once"})
    assert result.returncode == 0, result.stderr
    assert re.search(rf"Warning: rank 0 {warning}.*Restarting all ranks.*Resuming after step 2", result.stdout, re.S)
    assert has_ended(tmp_path / "flag")
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4, 5]
    trained(SGD | {"algorithm.objective": f"{OBJECTIVES}:plain", "trainer.output_dir": tmp_path / "one"}, "ling_2")
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "one/hf"), 1e-5)


@pytest.mark.slow
def test_ray_ranks_roll_back_and_go_on_as_one_rank_does(on_ray, trained, tmp_path):
    """test_reading.py rolls back more layouts, without Ray."""
    changes = SGD | {"algorithm.objective": f"{OBJECTIVES}:is_not_finite_once", "guard.action": "rollback"}
    result = on_ray(changes | {"launcher.workers": 2, "parallel.ep": 2})
    assert result.returncode == 0, result.stderr
    metrics = read_rows(tmp_path / "run/metrics.jsonl")
    assert [row.get("guard/rolled_back_to") for row in metrics] == [None, None, 0, None, None]
    trained(changes | {"trainer.output_dir": tmp_path / "one"}, "ling_2")
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "one/hf"), 1e-5)


@pytest.mark.parametrize(("losses", "ran"), [(3, True), (4, False)])
def test_a_rank_that_is_lost_while_the_ranks_start_counts_as_a_restart(monkeypatch, losses, ran):
    starts, sessions = [], []

    def start(config):
        starts.append(config)
        if len(starts) <= losses:
            raise RankLostError("rank 0 died")
        return start_workers(configure("m"))

    monkeypatch.setattr(job, "start_workers", start)
    with suppress(RankLostError):
        job.with_workers(configure("m", {"launcher.name": "ray"}), sessions.append)
    assert (len(starts), len(sessions)) == (4, ran)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"reward.name": f"{FAULTS}:freezes_its_ray_actor_once"},
        {"environment.name": f"{FAULTS}:FreezesItsRayActorOnce", "reward.name": "auto", "reward.max_failures": 1},
    ],
    ids=["graders", "environments"],
)
def test_a_frozen_actor_that_runs_a_nodes_user_code_is_replaced(on_ray, tmp_path, changes):
    result = on_ray(changes | {"parallel.timeout_seconds": 20, "trainer.steps": 3})
    assert result.returncode == 0, result.stderr
    assert "did not answer for 20 s, and is killed" in result.stdout
    assert "Restarting all ranks" not in result.stdout
    assert has_ended(tmp_path / "flag")
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]


@pytest.mark.slow
def test_a_frozen_actor_does_not_outlive_a_killed_driver(on_ray, tmp_path):
    result = on_ray({"reward.name": f"{FAULTS}:freezes_its_ray_actor_and_kills_the_driver"})
    assert result.returncode == -signal.SIGKILL
    try:
        wait_until(lambda: has_ended(tmp_path / "flag"), 30)
    except AssertionError:
        psutil.Process(int((tmp_path / "flag").read_text())).kill()
        raise


def test_sigterm_to_every_process_saves_the_run(on_ray, trained, tmp_path):
    moving = {"optimizer.lr": 0.01, "trainer.steps": 3}
    result = on_ray(moving | {"reward.name": f"{FAULTS}:cancels_the_job_once"})
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, "")
    own_program, *signalled = (tmp_path / "flag").read_text().splitlines()
    assert int(own_program) == -signal.SIGTERM  # A reward can still end what it has started.
    assert {"raylet", "gcs_server", "ray::_Member"} <= {name.partition(".")[0] for name in signalled}
    assert len(open_checkpoint(tmp_path / "run/checkpoints/step_000001").parts["source"]["pool"]["groups"]) == 2
    for name in ("run", "unbroken"):
        trained(moving | {"trainer.output_dir": tmp_path / name}, "ling_2")
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "unbroken/hf"))


def test_live_environments_run_under_ray(on_ray, settings, tmp_path):
    rows = write_rows(tmp_path / "own.jsonl", [{"prompt": "say 1", "log": str(tmp_path / "log")}])
    episodes = {"environment.name": f"{AGENTS}:Shell", "reward.name": "auto", "data.train": rows, "trainer.steps": 1}
    result = on_ray(episodes | {"rollout": {"max_new_tokens": 30, "stop_token_ids": list(range(1003))}})
    assert result.returncode == 0, result.stderr
    assert read_rows(tmp_path / "run/metrics.jsonl")[0]["reward/mean"] == 1 + 2 + 3
    assert Counter(event[1] for event in read_rows(tmp_path / "log")) == {"reset": 8, "step": 24, "close": 8}


def test_a_request_larger_than_the_cluster_fails_with_the_numbers(on_ray):
    result = on_ray({"launcher.workers": 4000})
    assert result.returncode == 2
    assert "no room for launcher.workers=4000: the job needs 1000 CPUs, of " in result.stderr
    assert "Traceback" not in result.stderr


MISPLACED = """
import asyncio
from megatron_rl.workers.ray_cluster import connect_to_ray
from tests.support.harness import configure

connect_to_ray(None)
import ray
from megatron_rl.workers import ray_graders

nodes = [*ray.nodes(), {"NodeID": ray.NodeID.from_random().hex(), "Alive": True, "Resources": {"CPU": 1}}]
ray.nodes = lambda: nodes
real, starts = ray.kill, []
ray.kill = lambda actor: starts.append(real(actor))
workers = ray_graders.RayGraderPool(configure("m", {}))
print(asyncio.run(workers.prepare(["math"])), len(starts), len(workers._actors))
"""


@pytest.mark.slow
def test_graders_that_ray_puts_on_another_node_start_again_and_then_stay():
    result = run(on_loopback(sys.executable, "-c", MISPLACED), cwd=ROOT)
    assert result.stdout.endswith("[] 8 2\n"), result.stdout + result.stderr
    assert result.stderr.count("Ray does not place graders or environments on node") == 1


MEETS = """
import asyncio
everyone = asyncio.Barrier(1100)  # More than Ray lets an actor take by default.

async def meets(response, row):
    return await everyone.wait()
"""
MANY_CALLS = """
import sys
from megatron_rl.config import load_config
from megatron_rl.data.problems import Problem
from megatron_rl.rewards.arguments import GradingItem
from megatron_rl.rewards.rubric import Response, Rubric
from megatron_rl.workers.ray_cluster import connect_to_ray
from megatron_rl.rewards.graders import Graders

connect_to_ray(None)
from megatron_rl.workers.ray_graders import RayGraderPool

name = sys.argv[1]
keys = ["model.path=m", "data.train=d", f"reward.name={name}", "reward.workers=1", "reward.concurrency=1100"]
config = load_config(None, keys)
with Graders(config, [name], RayGraderPool(config)) as graders:
    scores = graders.start(Rubric(config), [GradingItem(Problem("", [], [], {}), Response(""))] * 1100).result()
print(len({each[name].value for each in scores}))
"""


@pytest.mark.slow
def test_an_async_reward_has_all_its_calls_in_flight_on_ray(tmp_path):
    (tmp_path / "mine.py").write_text(MEETS)
    result = run(on_loopback(sys.executable, "-c", MANY_CALLS, f"{tmp_path}/mine.py:meets"), cwd=ROOT)
    assert result.stdout.endswith("1100\n"), result.stdout + result.stderr


CANCELLED_CLUSTER = """
import time
import psutil
from megatron_rl.workers.ray_cluster import connect_to_ray, disconnect_from_ray

connect_to_ray(None)
time.sleep(15)  # Agents that are still starting end with their raylet anyway.
started = psutil.Process().children(recursive=True)
for process in started:
    process.terminate()
disconnect_from_ray()
left = [each for each in psutil.wait_procs(started, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]
print("Left:", [each.cmdline()[:3] for each in left])
for process in left:
    process.kill()
"""


@pytest.mark.slow
def test_a_private_cluster_leaves_no_process_after_sigterm_to_all():
    result = run(on_loopback(sys.executable, "-c", CANCELLED_CLUSTER), cwd=ROOT)
    assert result.stdout.endswith("Left: []\n"), result.stdout + result.stderr


LIST_PROCESSES = """
import psutil
from megatron_rl.workers.ray_cluster import connect_to_ray

connect_to_ray(None)
for process in psutil.Process().children():
    print(*process.cmdline()[:3])
"""


def test_a_private_cluster_has_no_api_server():
    result = run(on_loopback(sys.executable, "-c", LIST_PROCESSES), cwd=ROOT)
    assert "gcs_server" in result.stdout, result.stdout + result.stderr
    assert "dashboard.py" not in result.stdout
