"""Whole runs under torchrun."""

import re
import sys

import pytest

from megatron_rl.checkpoints.export import export
from megatron_rl.trainer.job import train
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    ROOT,
    as_overrides,
    assert_same_weights,
    configure,
    read_rows,
    run,
)
from tests.support.network import NODE_0_ADDRESS, on_loopback, on_two_nodes
from tests.support.references import stored_tensors
from tests.support.toy_rewards import SLOW_SECONDS

pytestmark = pytest.mark.long

SCRIPT = ROOT / "scripts/torchrun.sh"
TIMEOUT_SECONDS = SLOW_SECONDS * 2 // 3


@pytest.fixture
def settings(settings, tiny_model):
    return settings | {"model.path": tiny_model("ling_lite"), "optimizer": {"name": "sgd", "lr": 0.1}}


@pytest.fixture
def one_rank_weights(settings, tmp_path):
    train(configure(settings["model.path"], settings | {"trainer.output_dir": tmp_path / "one"}))
    return stored_tensors(tmp_path / "one/hf")


def launch(command):
    return run(command, env={"CUDA_VISIBLE_DEVICES": ""})


def test_ranks_outwait_a_rollout_longer_than_the_timeout(settings, one_rank_weights, tmp_path):
    slow = {"reward.name": f"{REWARDS}:slow_once", "parallel": {"ep": 2, "timeout_seconds": TIMEOUT_SECONDS}}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "-m", "megatron_rl", "train"]
    result = launch(on_loopback(*torchrun, BASE_CONFIG, *as_overrides(settings | slow)))
    assert result.returncode == 0, result.stderr
    assert read_rows(tmp_path / "run/metrics.jsonl")[1]["time/rollout"] > TIMEOUT_SECONDS
    assert result.stdout.count("step 2/2") == 1
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), one_rank_weights, 1e-5)


def test_two_nodes_train_as_one_rank_does(settings, one_rank_weights, tmp_path):
    meeting = ["NODES=2", f"MASTER_ADDR={NODE_0_ADDRESS}"]
    job = [SCRIPT, 1, BASE_CONFIG, *as_overrides(settings), "parallel.pp=2"]
    result = launch(on_two_nodes(*(["env", *meeting, f"NODE_RANK={node}", *job] for node in (0, 1))))
    assert result.returncode == 0, result.stderr
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), one_rank_weights, 1e-5)


def test_an_error_in_the_driver_saves_and_ends_all_ranks(settings, one_rank_weights, tmp_path):
    failing = {"reward.name": f"{REWARDS}:fails_in_third_step", "trainer.steps": 5, "parallel.tp": 2}
    result = launch(on_loopback(SCRIPT, 2, BASE_CONFIG, *as_overrides(settings | failing)))
    assert result.returncode == 1
    assert result.stderr.count("raised ZeroDivisionError") == 1
    export(tmp_path / "run", tmp_path / "exported", None, best=False)
    assert_same_weights(stored_tensors(tmp_path / "exported"), one_rank_weights, 1e-5)


def test_a_dead_rank_ends_the_job_by_name_and_one_rank_can_resume_it(settings, tmp_path):
    settings |= {"trainer.steps": 5, "trainer.save_every": 2}
    failing = {"reward.name": f"{REWARDS}:kills_rank_one", "parallel.ep": 2}
    result = launch(on_loopback(SCRIPT, 2, BASE_CONFIG, *as_overrides(settings | failing)))
    assert result.returncode == 1
    assert "Error: rank 0 lost another rank" in result.stderr
    assert re.search(r"Root Cause.*rank +: 1 .*SIGKILL", result.stderr, re.DOTALL)
    assert "The same command resumes after step 2" in result.stdout
    for name in ("run", "one"):
        train(configure(settings["model.path"], settings | {"trainer.output_dir": tmp_path / name}))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "one/hf"), 1e-5)
