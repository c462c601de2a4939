"""The collapse guard, on made-up curves and on runs whose weights one bad update wrecks."""

from itertools import count
from statistics import fmean

import numpy as np
import pytest

from megatron_rl.checkpoints.export import export
from megatron_rl.policy.policy import Policy
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.utils.errors import TrainingError
from moe.errors import EngineError
from tests.support.harness import assert_same_run, assert_same_weights, configure, read_rows
from tests.support.references import stored_tensors

pytestmark = pytest.mark.long

HEALTHY = {
    "train/grad_norm": 0.02,
    "mismatch/kl": 1e-3,
    "train/entropy": 0.4,
    "rollout/length": 13000,
    "router/imbalance": 2,
    "router/dead_experts": 0,
    "router/agreement": 0.9,
}


def events_of(curve):
    guard, events = CollapseGuard(configure("m").guard, 1), []
    for step, changes in enumerate(curve, 1):
        guard.check(step, HEALTHY | changes)
        events += guard.end_step(step)
    return [(event["step"], event["figure"]) for event in events]


@pytest.mark.parametrize("seed", range(3))
def test_ring_lites_slow_rise_is_caught_well_before_the_reward_falls(seed):
    """In its report, the norm goes from 0.02 at step 425 to 0.5 at 465, and then the reward falls."""
    norms = 0.02 * 25 ** ((np.arange(1, 466) - 425).clip(0) / 40) * np.random.default_rng(seed).lognormal(0, 0.25, 465)
    step, figure = events_of({"train/grad_norm": norm} for norm in norms)[0]
    assert (425 < step <= 450, figure) == (True, "grad_norm")


@pytest.mark.parametrize(
    ("figure", "change"),
    [
        ("mismatch", {"mismatch/kl": 0.01}),
        ("entropy", {"train/entropy": 0.08}),
        ("entropy", {"train/entropy": 2}),
        ("length", {"rollout/length": 300}),
        ("imbalance", {"router/imbalance": 4}),
        ("dead_experts", {"router/dead_experts": 100}),
        ("disagreement", {"router/agreement": 0.5}),
        ("grad_norm", {"train/grad_norm": float("nan")}),
    ],
)
def test_each_figure_trips_under_its_own_name(figure, change):
    assert events_of([{}] * 8 + [change, {}]) == [(9, figure)]


def test_harmless_changes_pass():
    better = {"train/grad_norm": 1e-4, "mismatch/kl": 1e-6, "router/imbalance": 1, "router/agreement": 1}
    assert not events_of([{}] * 8 + [better])
    assert not events_of([{"train/grad_norm": 0, "mismatch/kl": 1e-12}] * 20 + [{"mismatch/kl": 1e-8}])


def test_a_kl_that_rounding_explains_passes_however_low_route_replay_has_kept_it():
    assert not events_of([{"mismatch/kl": 2e-4}] * 8 + [{"mismatch/kl": 3e-3}])
    assert events_of([{"mismatch/kl": 2e-4}] * 8 + [{"mismatch/kl": 6e-3}]) == [(9, "mismatch")]


def test_a_small_kl_that_often_swings_tenfold_may_swing_further():
    swings = [{"mismatch/kl": kl} for kl in (2e-4, 3e-4, 6e-4, 9e-4, 2e-3)] * 2
    assert not events_of([*swings, {"mismatch/kl": 8e-3}])


LEARNING = {"optimizer": {"name": "sgd", "lr": 0.2}, "rollout.prompts": 4, "trainer.steps": 22, "trainer.save_every": 3}


@pytest.fixture
def wreck(monkeypatch):
    """Gives the chosen updates of this test a huge step uphill."""

    def at(*updates, rate=-1000.0):
        honest, calls = Policy._rate, count(1)
        monkeypatch.setattr(Policy, "_rate", lambda policy: rate if next(calls) in updates else honest(policy))

    return at


def test_a_collapse_is_rolled_back_and_the_reward_returns(trained, wreck, tmp_path, capsys):
    wreck(12, 22 + 12)
    warned = trained(LEARNING | {"trainer.output_dir": tmp_path / "warned"})
    assert "Warning: Collapse guard, step 13: " in capsys.readouterr().out
    metrics = trained(LEARNING | {"guard.action": "rollback", "trainer.keep_checkpoints": 9})
    assert [(row["step"], row["guard/rolled_back_to"]) for row in metrics if "guard/rolled_back_to" in row] == [(13, 9)]
    assert {(row["step"], row["action"]) for row in read_rows(tmp_path / "run/guard.jsonl")} == {(13, "rollback")}
    assert [row["prompts/drawn"] for row in metrics] == list(range(4, 89, 4))
    for step in (9, 13):
        export(tmp_path / f"run/checkpoints/step_{step:06}", tmp_path / str(step), None, False)
    assert_same_weights(stored_tensors(tmp_path / "13"), stored_tensors(tmp_path / "9"))
    before, collapsed = (fmean(row["reward/mean"] for row in rows) for rows in (warned[7:12], warned[-5:]))
    assert fmean(row["reward/mean"] for row in metrics[-5:]) > 0.8 * before > 4 * collapsed


def test_rollbacks_are_bounded_also_across_a_resume(trained, wreck, tmp_path):
    wreck(12, 17)
    changes = LEARNING | {"guard": {"action": "rollback", "max_actions": 1}, "trainer.keep_checkpoints": 1}
    assert trained(changes | {"trainer.steps": 15})[12]["guard/rolled_back_to"] == 9
    with pytest.raises(TrainingError, match=r"collapsed again, after guard\.max_actions=1"):
        trained(changes)


def test_a_rolled_back_run_resumes_exactly(trained, wreck, tmp_path):
    wreck(12, 16 + 12)
    changes = LEARNING | {"guard.action": "rollback", "rollout.mode": "partial", "trainer.steps": 16}
    metrics = trained(changes | {"trainer.output_dir": tmp_path / "unbroken"})
    assert (metrics[12]["guard/rolled_back_to"], metrics[12]["prompts/in_pool"]) == (9, 0)
    for steps in (9, 13, 16):
        trained(changes | {"trainer.steps": steps, "trainer.output_dir": tmp_path / "run"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_skipping_leaves_the_weights_and_gives_up_after_a_bound(trained, wreck, tmp_path):
    wreck(12)
    with pytest.raises(TrainingError, match="skipped updates in more than"):
        trained(LEARNING | {"guard": {"action": "skip", "max_actions": 2}})
    assert [row["guard/tripped"] > 0 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [False] * 12 + [True] * 3
    for step in (12, 15):
        export(tmp_path / f"run/checkpoints/step_{step:06}", tmp_path / str(step), None, False)
    assert_same_weights(stored_tensors(tmp_path / "15"), stored_tensors(tmp_path / "12"))


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("action", ["warn", "rollback"])
def test_weights_that_are_not_finite_are_never_resumed_or_exported(trained, wreck, tmp_path, action, step):
    wreck(step, rate=float("inf"))
    changes = LEARNING | {"guard.action": action, "trainer.steps": 4, "trainer.save_every": 1}
    if action == "warn":
        with pytest.raises(EngineError, match="not finite"):
            trained(changes)
    assert [row["step"] for row in trained(changes)] == [1, 2, 3, 4]
    assert all(each.isfinite().all() for each in stored_tensors(tmp_path / "run/hf").values())


def test_a_faulty_engine_costs_no_checkpoint(trained, tmp_path, monkeypatch):
    trained({"trainer.keep_checkpoints": 1})
    monkeypatch.setattr("rollout.embedded.decoder.Decoder.logits", lambda _, hidden: hidden * float("nan"))
    with pytest.raises(EngineError, match="not finite"):
        trained({"trainer.steps": 3})
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
