"""Whole runs on tiny models, in this process."""

import fcntl
import gc
import os
import pty
import re
import subprocess
import weakref
from statistics import fmean

import psutil
import pytest

from megatron_rl.config import load_config
from megatron_rl.tracking.health import HealthMonitor
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import TrainingError
from moe.errors import InputError
from rollout.embedded import EmbeddedEngine
from tests.support.harness import (
    BASE_CONFIG,
    ROOT,
    TRAIN,
    as_overrides,
    assert_same_weights,
    cli,
    read_rows,
    without_times,
    write_rows,
)
from tests.support.references import load_reference, response_logprobs, stored_tensors

C3PO = {"algorithm.name": "c3po", "algorithm.token_budget": 150}
SAMPLE = {"group": "a", "prompt_ids": [1, 5], "response_ids": [7, 8, 9], "reward": 1}


@pytest.mark.parametrize("algorithm", [{"rollout.prompts": 6}, C3PO | {"model.upcycle": {}}], ids=["grpo", "c3po"])
def test_reward_rises_and_the_engine_keeps_up(trained, settings, algorithm):
    changes = {"optimizer.lr": 0.01, "trainer.steps": 25, "trainer.eval_every": 10, "data.eval": settings["data.train"]}
    metrics = trained(changes | algorithm | {"evaluation.temperature": 1}, "llama_linear_rope")
    assert [row["step"] for row in metrics] == list(range(26))
    assert [row["step"] for row in metrics if "eval/accuracy" in row] == [0, 10, 20, 25]
    assert metrics[0]["eval/reward"] < 0.35
    assert metrics[-1]["eval/reward"] > 0.7
    assert fmean(row["reward/mean"] for row in metrics[-5:]) > 0.7
    assert max(row["mismatch/kl"] for row in metrics[1:]) < 1e-8


@pytest.mark.parametrize("mode", [pytest.param("partial", marks=pytest.mark.slow), "async"])
@pytest.mark.long
def test_reward_rises_on_stale_tokens_and_replay_repeats_the_run(trained, tmp_path, mode):
    rollout = {"mode": mode, "max_staleness": 2, "prompts": 6, "stop_token_ids": list(range(0, 1000, 9)), "save": True}
    changes = {"algorithm": {"name": "c3po", "token_budget": 60, "updates_per_rollout": 2}, "rollout": rollout}
    changes |= {"router.replay": "rollout", "optimizer": {"name": "sgd", "lr": 0.5}, "trainer.steps": 30}
    metrics = trained(changes)
    assert fmean(row["reward/mean"] for row in metrics[-5:]) > metrics[0]["reward/mean"] + 0.3
    assert 0 < max(row["rollout/staleness_max"] for row in metrics) <= 2
    assert {row["train/tokens"] for row in metrics} == {120}
    assert [row["layer"] for row in read_rows(tmp_path / "run/routers.jsonl")] == [[0, 2]] * 30

    replay = {"rollout.engine": "replay", "rollout.replay_path": tmp_path / "run/rollouts"}
    trained(changes | replay | {"trainer.output_dir": tmp_path / "again"})
    assert_same_weights(stored_tensors(tmp_path / "again/hf"), stored_tensors(tmp_path / "run/hf"))


def test_a_staleness_bound_of_zero_is_the_synchronous_run(trained, tmp_path):
    changes = C3PO | {"optimizer.lr": 0.01, "trainer.steps": 3, "rollout.stop_token_ids": list(range(0, 1000, 9))}
    ahead = {"rollout.mode": "async", "rollout.max_staleness": 0, "trainer.output_dir": tmp_path / "async"}
    assert without_times(trained(changes | ahead)) == without_times(trained(changes))
    assert_same_weights(stored_tensors(tmp_path / "async/hf"), stored_tensors(tmp_path / "run/hf"))


def test_the_shipped_gsm8k_config_trains_on_the_published_file(tiny_model, public_data, tmp_path):
    changes = {"model.path": tiny_model("llama"), "data.train": public_data / "gsm8k_train_2000.jsonl"}
    changes |= {"rollout.max_new_tokens": 4, "trainer": {"steps": 1, "output_dir": str(tmp_path)}}
    train(load_config("gsm8k", as_overrides(changes)))
    [step] = read_rows(tmp_path / "metrics.jsonl")
    assert (step["rollout/samples"], step["train/skipped"]) == (64, 0)


def test_c3po_tops_up_to_exactly_the_budget_and_replay_repeats_the_run(trained, tmp_path):
    changes = C3PO | {"rollout.stop_token_ids": list(range(0, 1000, 3)), "optimizer.lr": 0.01, "trainer.steps": 4}
    changes |= {"optimizer.name": "sgd"}
    metrics = trained(changes | {"rollout.save": True})
    for row in metrics:
        saved = read_rows(tmp_path / f"run/rollouts/step_{row['step']:06}.jsonl")
        assert row["train/tokens"] == 150
        assert row["budget/surplus_tokens"] == sum(len(sample["response_ids"]) for sample in saved) - 150
        assert [sample["group"] for sample in saved] == sorted(sample["group"] for sample in saved)
    assert metrics[0]["rollout/prompts"] > 7  # Full-length responses would have needed 7.

    replay = {"rollout.engine": "replay", "rollout.replay_path": tmp_path / "run/rollouts", "data.train": None}
    trained(changes | replay | {"trainer.output_dir": tmp_path / "again", "trainer.micro_batch_tokens": 40})
    assert_same_weights(stored_tensors(tmp_path / "again/hf"), stored_tensors(tmp_path / "run/hf"), 1e-6)


def test_saved_rollouts_hold_the_sampled_ids_and_their_log_probs(trained, tiny_model, tmp_path):
    trained({"rollout.save": True, "rollout.temperature": 0.6, "trainer.steps": 1})
    reference = load_reference(tiny_model("qwen3_moe"))
    for sample in read_rows(tmp_path / "run/rollouts/step_000001.jsonl"):
        expected = response_logprobs(reference, sample["prompt_ids"], sample["response_ids"], 0.6)
        assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(trained, tmp_path):
    rewards = [row["reward/mean"] for row in trained()]
    for seed in (0, 1):
        train(
            load_config(tmp_path / "run/config.yaml", [f"trainer.output_dir={tmp_path}/{seed}", f"trainer.seed={seed}"])
        )
        assert ([row["reward/mean"] for row in read_rows(tmp_path / f"{seed}/metrics.jsonl")] == rewards) == (seed == 0)


def test_a_replayed_shortfall_trains_on_what_there_is(trained, tmp_path):
    rows = write_rows(tmp_path / "saved.jsonl", [SAMPLE, SAMPLE | {"reward": 0, "response_ids": [4]}])
    metrics = trained(C3PO | {"rollout.engine": "replay", "rollout.replay_path": rows})
    assert [(row["train/tokens"], row["budget/fill"], row["reward/mean"]) for row in metrics] == [(4, 4 / 150, 0.5)] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_ids": []}, "line 2: response_ids"),
        ({"reward": None}, "line 2: reward"),
        ({"response_ids": [1003]}, "line 2: token id 1003 is outside"),
        ({"response_ids": [5] * 511}, "line 2: 513 tokens are more than the model's 512 positions"),
        ({"logprobs": [-1.0]}, "line 2: 1 logprobs for 3 response_ids"),
        ({"prompt_ids": [9]}, "line 2: group 'a' appeared earlier with different prompt_ids"),
        ({"routes": "AAEC"}, "line 2: routes should be base64 of 4 tokens x 2 MoE layers x 3 experts, as uint8"),
        ({"routes": "AAEC" * 7 + "é"}, "line 2: routes should be base64"),
        ({"routes": "AAEC" * 7 + "AAEB"}, "line 2: routes repeat an expert"),
        ({"routes": "AAEC" * 7 + "AAEM"}, "outside the model's 12"),
    ],
)
def test_bad_saved_rollouts_are_named(trained, tmp_path, change, message):
    rows = write_rows(tmp_path / "saved.jsonl", [SAMPLE, SAMPLE | change])
    with pytest.raises(InputError, match=message):
        trained({"rollout.engine": "replay", "rollout.replay_path": rows})


@pytest.mark.parametrize(("key", "value"), [("router.replay", "rollout"), ("algorithm.correction", "tis")])
def test_saved_rollouts_must_hold_what_the_settings_use(trained, tmp_path, key, value):
    rows = write_rows(tmp_path / "saved.jsonl", [SAMPLE])
    with pytest.raises(InputError, match=f"line 1: .* is missing. To train without it, set {key}=none"):
        trained({"rollout.engine": "replay", "rollout.replay_path": rows, key: value})


def test_settings_that_probably_mislead_are_pointed_out(trained, capsys):
    trained({"router.replay": "trainer", "algorithm.name": "gspo", "trainer.steps": 0})
    output = capsys.readouterr().out
    assert "Warning: GSPO" in output
    assert "Warning: router.replay=trainer" in output


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"router.replay": "rollout"}, "is dense and has no routers. Set router.replay=none"),
        ("qwen3_moe", {"router.bias_update_rate": 0.1}, "have no expert bias"),
        ("llama", {"router.z_coef": 0.1}, "router.z_coef has no effect"),
        ("llama", {"parallel.tp": 2}, "tp x cp x pp is 2, which does not divide the 1 running rank."),
        ("llama", {"rollout.max_new_tokens": 512}, "no room for a prompt in the model's 512 positions"),
        ("llama", {"model.freeze": ["embed"]}, "'embed' matches no tensor"),
        ("llama", {"model.freeze": ["*q_proj*"]}, "freeze both or neither"),
        ("llama", {"model.freeze": ["*"]}, "nothing to train"),
        ("llama", {"model.megatron.fp8": "hybrid"}, "model.megatron.fp8 needs model.backend=te"),
        ("llama", {"model.megatron.recompute_granularity": "full"}, "Megatron refuses this layout or these"),
        ("qwen3_moe", {"model.megatron.moe_token_dispatcher_type": "flex"}, "flex needs model.backend=te"),
        ("llama", {"reward.name": "math"}, "rows.jsonl, line 1: no answer"),
        ("llama", {"rollout.stop_token_ids": [2000]}, "outside the model's vocabulary"),
        ("qwen3_moe", {"model.upcycle": {}}, "already has experts"),
    ],
)
def test_runs_that_cannot_work_are_refused_before_anything_is_written(trained, tmp_path, family, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        trained(changes, family)
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten(trained, capsys):
    metrics = trained()
    assert trained() == metrics
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(InputError, match="already holds a run"):
        trained({"trainer.seed": 1})


def test_a_users_own_files_are_never_overwritten(trained, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(InputError, match="will not be overwritten"):
        trained({"trainer.output_dir": tmp_path})
    assert (tmp_path / "config.yaml").read_text() == "# mine"


def test_two_runs_cannot_share_a_folder(trained, tmp_path):
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="another run is using"):
            trained()


def test_waste_is_pointed_out_once(trained, capsys):
    trained({"algorithm.token_budget": 5, "rollout.group_size": 1, "trainer.steps": 7})
    output = capsys.readouterr().out
    assert (output.count("outside the token budget"), output.count("rewards have tied")) == (1, 1)


@pytest.mark.parametrize(
    ("kls", "ess", "causes"),
    [
        ([0.2, 0.01, 0.2, 0.01, 0.2], 0.9, ["mismatch"]),
        ([0.2, 0.01, 0.01, 0.01, 0.2], 0.9, []),
        ([0.05] * 5, 0.9, []),
        ([0.05] * 5, 0.2, ["mismatch"]),
    ],
)
def test_a_lasting_gap_to_the_engine_is_pointed_out(kls, ess, causes):
    monitor = HealthMonitor()
    others = {"train/skipped": 0, "train/updates": 1, "prompts/retired": 0, "prompts/trained": 1}
    for step, kl in enumerate(kls, 1):
        monitor.observe(others | {"step": step, "mismatch/kl": kl, "mismatch/ess": ess})
    assert [finding.cause for finding in monitor.findings()] == causes


@pytest.mark.parametrize(
    ("retired_so_far", "causes"),
    [
        ([0, 3, 6, 6, 9], ["retired"]),
        ([0, 2, 4, 6, 8], []),  # A quarter of what each step trains on.
        ([0, 64, 64, 64, 64], []),  # A rollback has emptied the buffer.
        ([64] * 5, []),  # The run has resumed after one.
        ([0] * 100 + [4, 8, 12], ["retired"]),  # Responses have grown, late in the run.
    ],
)
def test_only_a_lasting_loss_of_stale_groups_is_pointed_out(retired_so_far, causes):
    monitor = HealthMonitor()
    for step, retired in enumerate(retired_so_far, 1):
        counts = {"prompts/retired": retired, "prompts/trained": 8 * step}
        monitor.observe(counts | {"step": step, "train/skipped": 0, "train/updates": 1})
    assert [finding.cause for finding in monitor.findings()] == causes


def test_a_run_of_non_finite_gradients_stops_training():
    watch, skipped = HealthMonitor(), {"step": 1, "train/skipped": 2, "train/updates": 2}
    for _ in range(4):
        watch.observe(skipped)
    with pytest.raises(TrainingError, match="not finite 5 steps in a row"):
        watch.observe(skipped)


@pytest.mark.long
def test_piped_output_is_plain_lines(tiny_model, settings):
    result = cli("train", BASE_CONFIG, *as_overrides(settings | {"model.path": tiny_model("ling_lite")}))
    assert (result.returncode, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout
    assert re.findall(r"^step (\d)/2  reward", result.stdout, re.MULTILINE) == ["1", "2"]


@pytest.mark.long
def test_a_terminal_gets_a_live_bar(tiny_model, settings):
    screen, terminal = pty.openpty()
    overrides = as_overrides(settings | {"model.path": tiny_model("llama")})
    command, shown = [*TRAIN, BASE_CONFIG, *overrides], b""
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}, cwd=ROOT) as process:
        os.close(terminal)
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # How Linux reports that the other end has closed.
            pass
    assert process.returncode == 0
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in shown.decode()
    assert "step 2/2" in shown.decode()


def test_a_finished_run_leaves_no_model_and_no_threads_behind(trained, tmp_path):
    def threads_after_run(name):
        trained({"trainer.output_dir": tmp_path / name})
        gc.collect()
        return psutil.Process().num_threads()

    assert threads_after_run("first") + 5 > threads_after_run("second")


def test_the_engines_routes_are_compared_unless_that_is_turned_off(trained, tmp_path):
    assert trained()[0]["router/agreement"] == 1
    off = trained({"router.compare_with_engine": False, "trainer.output_dir": tmp_path / "off"})
    assert "router/agreement" not in off[0]


def test_a_finished_run_frees_its_engine_without_waiting_for_the_garbage_collector(trained, monkeypatch):
    """Under Ray nothing collects the driver's garbage between stages, and the engine may hold GPU memory."""
    engines, start = weakref.WeakSet(), EmbeddedEngine.start
    monkeypatch.setattr(EmbeddedEngine, "start", lambda self, sampling: engines.add(self) or start(self, sampling))
    gc.disable()
    try:
        metrics = trained({"rollout": {"mode": "partial", "pool_size": 16, "stop_token_ids": [*range(0, 1000, 4)]}})
        assert (metrics[-1]["prompts/in_pool"] > 0, len(engines)) == (True, 0)
    finally:
        gc.enable()
