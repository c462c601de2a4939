"""`rollout.quantization=fp8` on the embedded engine, and the correction that comes with it."""

import pytest
import torch

from megatron_rl.trainer.job import train
from tests.support.fp8_models import FP8, rounded_model
from tests.support.harness import BASE_CONFIG, assert_same_weights, command, configure, read_rows, write_rows
from tests.support.references import stored_tensors
from tests.support.rollout_gap import largest_gap


@pytest.mark.parametrize("family", ["deepseek_v3", "granite_moe", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_the_engine_samples_from_the_rounded_weights_of_each_step(family, tiny_model, trained, tmp_path):
    changes = FP8 | {"rollout.save": True, "optimizer.lr": 0.01}
    trained(changes | {"trainer.steps": 1, "trainer.output_dir": tmp_path / "one"}, family)
    metrics = trained(changes, family)
    for step, folder in ((1, tiny_model(family)), (2, tmp_path / "one/hf")):
        rollouts = tmp_path / f"run/rollouts/step_00000{step}.jsonl"
        assert largest_gap(rounded_model(folder, tmp_path / f"rounded-{step}"), rollouts) < 1e-4
        # The trainer's own weights are not rounded.
        assert metrics[step - 1]["mismatch/max"] == pytest.approx(largest_gap(folder, rollouts), abs=1e-4)
        assert metrics[step - 1]["mismatch/max"] > 0.01


def test_a_run_is_corrected_as_by_tis_unless_that_is_turned_off(tiny_model, settings, tmp_path):
    def weights_after(correction):
        own = {"trainer.output_dir": tmp_path / str(correction), "algorithm.correction": correction}
        train(configure(tiny_model("qwen3_moe"), settings | FP8 | own | {"optimizer": {"name": "sgd", "lr": 0.1}}))
        return stored_tensors(tmp_path / str(correction) / "hf")

    by_default = weights_after(None)
    assert_same_weights(by_default, weights_after("tis"))
    assert not torch.allclose(by_default["lm_head.weight"], weights_after("none")["lm_head.weight"], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "correction", "upper_bound"),
    [
        ({}, "none", float("inf")),
        (FP8, "tis", 2),
        (FP8 | {"algorithm.correction_high": 3}, "tis", 3),
        (FP8 | {"algorithm.correction": "none"}, "none", float("inf")),
        (FP8 | {"algorithm.correction": "icepop"}, "icepop", 5),
        (FP8 | {"rollout.mode": "partial"}, "icepop", 5),
        (FP8 | {"rollout.mode": "async"}, "importance", float("inf")),
        (FP8 | {"rollout.mode": "async", "rollout.max_staleness": 0}, "tis", 2),
        (FP8 | {"algorithm.name": "distill", "teacher.path": "teacher"}, "none", float("inf")),
        (FP8 | {"algorithm.name": "sft", "data.train": "rows.jsonl"}, "none", float("inf")),
    ],
)
def test_the_default_correction(changes, correction, upper_bound):
    method = configure("model", changes).method
    assert (method.correction, method.correction_high) == (correction, upper_bound)


def test_an_evaluation_outside_a_run_rounds_too(tiny_model, settings, tmp_path):
    rows = write_rows(tmp_path / "held-out.jsonl", [{"prompt": f"say {n} briefly"} for n in range(12)])

    def responses(name, model, *overrides):
        words = [f"model.path={model}", f"data.eval={rows}", f"reward.name={settings['reward.name']}", *overrides]
        result = command("eval", BASE_CONFIG, *words, f"trainer.output_dir={tmp_path / name}")
        assert result.returncode == 0, result.stderr
        return [row["response"] for file in (tmp_path / name).glob("eval*/*/*.jsonl") for row in read_rows(file)]

    folder = tiny_model("qwen3_moe")
    by_transformers = responses("by-transformers", rounded_model(folder, tmp_path / "rounded"))
    assert responses("fp8", folder, "rollout.quantization=fp8") == by_transformers != responses("plain", folder)
