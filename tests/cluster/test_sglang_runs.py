"""Whole runs with real SGLang servers under each launcher, and how they end."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from megatron_rl.checkpoints.store import open_checkpoint
from rollout.sglang.cpu import SPAWN_VARIABLE
from tests.support.agent_runs import agent_settings
from tests.support.forked import forked_cli
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    ROOT,
    TRAIN,
    as_overrides,
    environment,
    read_rows,
    run,
    wait_until,
)
from tests.support.network import (
    NODE_0_ADDRESS,
    listening_addresses,
    network_of,
    on_loopback,
    on_two_nodes,
    processes_in,
)
from tests.support.proxy import behind_proxy
from tests.support.references import load_reference, response_logprobs
from tests.support.tool_models import write_calling_model

pytestmark = pytest.mark.long

TORCHRUN = ROOT / "scripts/torchrun.sh"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
RAY_EP2 = {"launcher.name": "ray", "launcher.workers": 2, "parallel.ep": 2}
PROXY_VARIABLES = {
    "qwen3_moe_all_routed": ["http_proxy", "https_proxy"],
    "ling_lite": ["HTTP_PROXY", "HTTPS_PROXY"],
    "ling_2": ["all_proxy"],
}
RUNS = {
    "qwen3-moe-ray-ep2-two-engines": (
        "qwen3_moe_all_routed",
        TRAIN,
        RAY_EP2 | {"rollout.engines": 2, "rollout.placement": "disaggregated", "rollout.temperature": 0.7},
    ),
    "ling-lite-torchrun-pp2-ipc-offload": (
        "ling_lite",
        [TORCHRUN, 2],
        {"parallel.pp": 2, "rollout.sync": "ipc", "rollout.offload": True, "algorithm.kl_coef": 0.1},
    ),
    "ling-2-in-process-engine-tp2-ep2": (
        "ling_2",
        TRAIN,
        {"rollout.tp": 2, "rollout.ep": 2, "rollout.temperature": 0.7, "rollout.server_args.max-total-tokens": 2048},
    ),
}


@pytest.fixture
def job(tiny_model, settings):
    def arguments(family, changes):
        moving = {"rollout.engine": "sglang", "rollout.save": True, "optimizer.lr": 0.01, "trainer.steps": 4}
        moving |= {"router.replay": "rollout"} if family not in ("llama", "qwen3") else {}
        return [BASE_CONFIG, *as_overrides(settings | moving | {"model.path": tiny_model(family)} | changes)]

    return arguments


def assert_engine_kept_up(run_folder, start, temperature):
    metrics = read_rows(run_folder / "metrics.jsonl")
    assert [(row["mismatch/max"] < 1e-4, row["router/agreement_min"]) for row in metrics] == [(True, 1)] * 4
    reference = load_reference(start)

    def distance_from_start(step):
        return max(
            np.abs(
                row["logprobs"] - response_logprobs(reference, row["prompt_ids"], row["response_ids"], temperature)
            ).max()
            for row in read_rows(run_folder / f"rollouts/step_{step:06}.jsonl")
        )

    assert distance_from_start(1) < 1e-4
    assert distance_from_start(4) > 0.1


@pytest.mark.parametrize("name", RUNS)
def test_engine_and_trainer_agree_while_the_weights_move(name, job, tiny_model, tmp_path):
    """Each also runs with a proxy set, which must receive nothing."""
    family, launcher, changes = RUNS[name]
    as_on_a_gpu = {SPAWN_VARIABLE: "1"} if family == "ling_lite" else {}
    command = behind_proxy(PROXY_VARIABLES[family], *launcher, *job(family, changes))
    result = run(on_loopback(*command), env=ON_CPU | as_on_a_gpu)
    assert result.returncode == 0, result.stderr
    assert_engine_kept_up(tmp_path / "run", tiny_model(family), changes.get("rollout.temperature", 1))
    logs = [log.read_text() for log in (tmp_path / "run/logs").glob("engine-*.log")]
    assert sum("'load_format': 'dummy'" not in log for log in logs) == 1  # One server reads the checkpoint.
    assert ["Prefill batch" in log.rpartition("Cache flushed")[0].partition("Cache flushed")[2] for log in logs] == [
        True
    ] * changes.get("rollout.engines", 1)


def torchrun_on_two_nodes(arguments):
    meeting = ["NODES=2", f"MASTER_ADDR={NODE_0_ADDRESS}"]
    return on_two_nodes(*(["env", *meeting, f"NODE_RANK={node}", TORCHRUN, 1, *arguments] for node in (0, 1)))


@pytest.mark.slow
def test_two_nodes_each_run_an_engine(job, tiny_model, tmp_path):
    model = tiny_model("granite_moe", head_dim=12)
    changes = {"model.path": model, "parallel.ep": 2, "rollout.engines": 2}
    result = run(torchrun_on_two_nodes(job("granite_moe", changes)), env=ON_CPU)
    assert result.returncode == 0, result.stderr
    assert_engine_kept_up(tmp_path / "run", model, 1)


@pytest.mark.slow
def test_an_engine_spans_two_nodes_and_is_replaced_when_it_loses_the_second(job, tiny_model, tmp_path):
    rollout = {"tp": 2, "dp": 2, "ep": 2, "sync": "ipc", "offload": True, "max_new_tokens": 30, "stop_token_ids": []}
    command = torchrun_on_two_nodes(job("deepseek_v3", {"parallel.ep": 2, "rollout": rollout}))
    metrics = tmp_path / "run/metrics.jsonl"
    output = tmp_path / "output"
    with output.open("w") as file:
        process = psutil.Popen(command, env=environment(ON_CPU), stdout=file, stderr=file)
    try:
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()), 900)
        assert process.poll() is None, output.read_text()
        parts = [each for each in process.children(recursive=True) if "rollout.sglang.launcher" in each.cmdline()]
        [second] = {os.getpgid(each.pid) for each in parts if network_of(each.pid) != network_of(process.pid)}
        os.killpg(second, signal.SIGKILL)
        assert process.wait(900) == 0, output.read_text()
    finally:
        with suppress(psutil.NoSuchProcess):
            for leftover in [*process.children(recursive=True), process]:
                leftover.kill()
    assert output.read_text().count("Replacing it") == 1
    assert_engine_kept_up(tmp_path / "run", tiny_model("deepseek_v3"), 1)
    for log in ("engine-0.log", "engine-0-node-1.log"):
        starts = re.findall(r"load_format\W+(auto|dummy)", (tmp_path / "run/logs" / log).read_text())
        assert starts == ["auto", "dummy"]


@contextmanager
def in_training(command, tmp_path):
    """Yields the job once it has made a step. Afterwards, none of its processes may remain."""
    metrics, output = tmp_path / "run/metrics.jsonl", (tmp_path / "output").open("w")
    options = {"env": environment(ON_CPU), "stdout": output, "stderr": output, "start_new_session": True}
    with output, subprocess.Popen(on_loopback(*command), **options) as process:
        wait_until(lambda: network_of(process.pid) != network_of(os.getpid()))
        network = network_of(process.pid)
        try:
            wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()))
            assert process.poll() is None, (tmp_path / "output").read_text()
            assert all(address.is_loopback for address in listening_addresses(process.pid))
            assert len(processes_in(network)) > 3
            yield process, network
            process.wait(120)
            wait_until(lambda: not processes_in(network), 60)
        finally:
            for leftover in processes_in(network):
                with suppress(psutil.NoSuchProcess):
                    leftover.kill()


def newest_step(tmp_path):
    return open_checkpoint(max((tmp_path / "run/checkpoints").glob("step_*"))).header.step


ENDLESS = {"trainer.steps": 10**6, "optimizer.lr": 0}


@pytest.mark.parametrize(
    ("launcher", "changes"),
    [(TRAIN, {"launcher.name": "ray"}), pytest.param([TORCHRUN, 2], {}, marks=pytest.mark.slow)],
    ids=["ray", "torchrun"],
)
def test_a_killed_driver_leaves_nothing_behind(job, tmp_path, launcher, changes):
    with in_training([*launcher, *job("qwen3_moe_all_routed", ENDLESS | changes)], tmp_path) as (process, _):
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"launcher.name": "ray"}], ids=["alone", "ray"])
def test_sigterm_to_every_process_keeps_the_tokens_that_a_server_holds(job, tmp_path, changes):
    long = ENDLESS | {"rollout.max_new_tokens": 300, "rollout.stop_token_ids": []}
    log = tmp_path / "run/logs/engine-0.log"
    with in_training([*TRAIN, *job("qwen3_moe_all_routed", long | changes)], tmp_path) as (process, network):
        processes = processes_in(network)
        assert any("megatron_rl.workers.readers" in each.cmdline() for each in processes) == (not changes)
        earlier = log.read_text().count("Decode batch")
        wait_until(lambda: log.read_text().count("Decode batch") > earlier, every=0.01)
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.terminate()
    assert process.returncode == 128 + signal.SIGTERM, (tmp_path / "output").read_text()
    groups = open_checkpoint(max((tmp_path / "run/checkpoints").glob("step_*"))).parts["source"]["pool"]["groups"]
    assert any(len(each["ids"]) and each["ending"] is None for group in groups for each in group["responses"])


def test_ctrl_c_saves_and_leaves_nothing_behind(job, tmp_path):
    with in_training([*TRAIN, *job("qwen3", ENDLESS | {"launcher.name": "ray"})], tmp_path) as (process, network):
        # A dense model has no routes, and its replies are read beside the server all the same. That reader may die.
        [reply_reader] = [each for each in processes_in(network) if "ray::_ReaderAct" in each.name()]
        reply_reader.kill()
        metrics = tmp_path / "run/metrics.jsonl"
        steps = len(read_rows(metrics))
        wait_until(lambda: process.poll() is not None or len(read_rows(metrics)) > steps + 1)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    assert "Restarting all ranks" not in (tmp_path / "output").read_text()
    assert newest_step(tmp_path) == len(read_rows(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize(
    ("fault", "message", "changes"),
    [
        (signal.SIGKILL, "SGLang engine 0 was ended by SIGKILL", {}),
        pytest.param(
            signal.SIGSTOP, "within rollout.hang_seconds=8", {"rollout.hang_seconds": 8}, marks=pytest.mark.slow
        ),
        pytest.param(
            signal.SIGKILL, "by SIGKILL", {"rollout": {"sync": "ipc", "offload": True}}, marks=pytest.mark.slow
        ),
        pytest.param(
            signal.SIGKILL, "by SIGKILL", {"rollout": {"mode": "async", "engines": 2}}, marks=pytest.mark.slow
        ),
    ],
    ids=["killed", "frozen", "killed-with-offload", "one-of-two-killed"],
)
def test_a_server_lost_in_mid_generation_is_replaced(job, tmp_path, fault, message, changes):
    """The run ends by a SIGUSR1 to torchrun."""
    long = {"trainer.steps": 10**6, "rollout.max_new_tokens": 50, "rollout.stop_token_ids": []}
    log, metrics = tmp_path / "run/logs/engine-0.log", tmp_path / "run/metrics.jsonl"
    with in_training([TORCHRUN, 2, *job("qwen3_moe_all_routed", long | changes)], tmp_path) as (process, network):
        server = min(each.pid for each in processes_in(network) if "rollout.sglang.launcher" in each.cmdline())
        earlier = log.read_text().count("Prefill batch")
        wait_until(lambda: log.read_text().count("Prefill batch") > earlier)
        os.killpg(server, fault)
        steps = len(read_rows(metrics))
        wait_until(lambda: process.poll() is not None or len(read_rows(metrics)) > steps + 2)
        process.send_signal(signal.SIGUSR1)
    output, rows = (tmp_path / "output").read_text(), read_rows(metrics)
    assert message in output
    assert output.count("Replacing it") == sum(row["engine/lost_servers"] for row in rows) == 1
    assert newest_step(tmp_path) == len(rows) > steps + 2
    assert [(row["train/tokens"], row["prompts/trained"]) for row in rows] == [(400, 2 * row["step"]) for row in rows]
    assert all(row["mismatch/max"] < 1e-4 for row in rows if not row["rollout/staleness"])
    if fault == signal.SIGKILL and not changes:  # New servers load the starting model, and must take the trained one.
        result = forked_cli("train", *job("qwen3_moe_all_routed", long | {"trainer.steps": len(rows) + 1}))
        assert result.returncode == 0, result.stderr
        assert read_rows(metrics)[:-1] == rows
        assert read_rows(metrics)[-1]["mismatch/max"] < 1e-4


@pytest.mark.slow
def test_rlpr_takes_turns_with_a_server_and_another_evaluates_its_checkpoint(job, settings, tmp_path):
    settings["data.train"].write_text('{"prompt": "say 1", "answer": "1"}\n{"prompt": "say 2", "answer": "2"}')
    changes = {"reward": {"name": "rlpr", "plus": settings.pop("reward.name")}, "data.eval": settings["data.train"]}
    arguments = job("qwen3_moe_all_routed", changes | RAY_EP2 | {"rollout.offload": True, "rollout.mode": "partial"})
    for more in ([], ["+trainer.val_only=True"]):
        result = run(on_loopback(*TRAIN, *arguments, *more), env=ON_CPU)
        assert result.returncode == 0, result.stderr
    last, alone = (read_rows(tmp_path / f"run/eval/{name}/responses.jsonl") for name in ("step_000004", "alone_1"))
    assert alone == last != read_rows(tmp_path / "run/eval/step_000000/responses.jsonl")


@pytest.mark.slow
def test_routes_lost_with_their_reader_cost_no_step(job, tmp_path):
    own = {"launcher.name": "ray", "reward.name": f"{REWARDS}:kills_a_reply_reader_once", "rollout.mode": "partial"}
    result = run(on_loopback(*TRAIN, *job("qwen3_moe_all_routed", own | {"trainer.steps": 6})), env=ON_CPU)
    assert result.returncode == 0, result.stderr
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert "with their routes" in result.stdout
    assert "Resuming after step" in result.stdout
    assert not (tmp_path / "run/superseded").exists()


@pytest.mark.slow
def test_a_branching_agent_on_ray_keeps_the_routes_that_its_driver_never_sees(tiny_model, tmp_path):
    model = write_calling_model(tiny_model("qwen3_moe_all_routed"), tmp_path / "model")
    changes = RAY_EP2 | {"model.path": model, "rollout.engine": "sglang", "optimizer.lr": 0.01}
    result = forked_cli("train", BASE_CONFIG, *as_overrides(agent_settings(tmp_path) | changes))
    assert result.returncode == 0, result.stderr
    for row in read_rows(tmp_path / "run/metrics.jsonl"):
        assert (row["mismatch/kl"] < 1e-7, row["router/agreement_min"], row["rollout/sequences"] > 2) == (True, 1, True)
