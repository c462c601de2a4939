"""`mismatch/merge_error` and its warnings, against peft's own merge rounded to bf16."""

import pytest
import torch

from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.health import HealthMonitor, config_warnings
from megatron_rl.trainer.job import train
from tests.support.harness import BASE_CONFIG, ROOT, as_overrides, command, configure, read_rows, run, write_rows
from tests.support.network import on_loopback
from tests.support.peft_reference import changed_copy, save_peft_adapter, with_peft
from tests.support.published import rewritten
from tests.support.references import load_reference, stored_tensors

BF16 = {"model.dtype": "bfloat16"}
STILL = {"optimizer.lr": 0, "trainer.steps": 1}


@pytest.fixture
def base(tiny_model, tmp_path):
    """Its values are those of a bf16 checkpoint."""
    source = tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=4)
    tensors = {name: each.bfloat16().float() for name, each in stored_tensors(source).items()}
    return rewritten(source, tmp_path / "base", tensors)


def adapter_of_size(base, target, size):
    """With a random B of this size."""
    made = save_peft_adapter(target.with_name("made"), base, target_modules="all-linear")
    return changed_copy(
        made,
        target,
        tensors=lambda tensors: {name: each * size if "lora_B" in name else each for name, each in tensors.items()},
    )


def flat(model):
    return torch.cat([each.detach().flatten() for _, each in sorted(model.named_parameters())]).double()


def share_lost(base, adapter, merged=None):
    """By the weights in the folder `merged`, or else by peft's merge in bf16."""
    start = flat(load_reference(base).model)
    exact = flat(with_peft(base, adapter).model.merge_and_unload())
    kept = flat(load_reference(merged).model) if merged else exact.float().bfloat16().double()
    return 1 - float((kept - start) @ (exact - start) / (exact - start).square().sum())


def logged(tmp_path):
    return [row.get("mismatch/merge_error") for row in read_rows(tmp_path / "run/metrics.jsonl")]


@pytest.mark.parametrize(("size", "low", "high"), [(1e-4, 0.9, 1), (3e-3, 0.1, 0.5), (0.1, -0.01, 0.01)])
def test_the_metric_is_the_share_that_the_export_loses(base, settings, tmp_path, capsys, caplog, size, low, high):
    adapter = adapter_of_size(base, tmp_path / "adapter", size)
    train(configure(base, settings | BF16 | STILL | {"model.lora.path": adapter}))
    expected = share_lost(base, adapter)
    assert low < expected < high
    assert logged(tmp_path) == pytest.approx([expected], abs=2e-3)
    assert share_lost(base, adapter, tmp_path / "run/hf") == pytest.approx(expected, abs=2e-3)
    output = capsys.readouterr().out
    assert ("hf/ is in bf16" in output) == (expected > 0.5)
    if expected > 0.5:  # The warning's advice works.
        assert f"rounds away {expected:.0%} of" in output
        assert command("export", tmp_path / "run", tmp_path / "exact", "--dtype", "float32").returncode == 0
        assert abs(share_lost(base, adapter, tmp_path / "exact")) < 1e-3
    for number, source in enumerate([tmp_path / "run", tmp_path / "run/adapter"]):
        caplog.clear()
        assert command("export", source, tmp_path / f"rounded-{number}", "--dtype", "bfloat16").returncode == 0
        assert (f"Merging has rounded away {expected:.0%} of" in caplog.text) == (expected > 0.5)


@pytest.mark.parametrize("engine_dtype", [torch.float32, torch.bfloat16])
def test_an_fp32_trainer_measures_in_its_engines_type(base, settings, tmp_path, capsys, monkeypatch, engine_dtype):
    monkeypatch.setattr(RunSpec, "engine_dtype", engine_dtype)  # As with SGLang on a GPU.
    adapter = adapter_of_size(base, tmp_path / "adapter", 1e-4)
    train(configure(base, settings | STILL | {"model.lora.path": adapter}))
    expected = share_lost(base, adapter) if engine_dtype == torch.bfloat16 else 0
    assert logged(tmp_path) == pytest.approx([expected], abs=2e-3)
    assert "hf/ is in bf16" not in capsys.readouterr().out


def test_an_engine_with_bf16_matrices_loses_as_much_as_a_bf16_one(base, settings, tmp_path, capsys):
    adapter = adapter_of_size(base, tmp_path / "adapter", 1e-4)
    train(configure(base, settings | STILL | {"model.lora.path": adapter, "rollout.quantization": "bf16"}))
    assert logged(tmp_path) == pytest.approx([share_lost(base, adapter)], abs=2e-3)
    assert "hf/ is in bf16" not in capsys.readouterr().out


def test_a_low_rate_draws_a_warning_with_bf16_matrices():
    config = configure("model", {"model.lora.rank": 2, "optimizer.lr": 1e-6, "rollout.quantization": "bf16"})
    assert any("low for LoRA" in warning for warning in config_warnings(config))


def test_the_metric_is_that_of_each_steps_own_adapter(base, settings, tmp_path):
    train(configure(base, settings | BF16 | {"model.lora.rank": 2, "optimizer.lr": 1e-4, "trainer.steps": 3}))
    first, _, last = logged(tmp_path)
    assert first > last + 0.05
    assert last == pytest.approx(share_lost(base, tmp_path / "run/adapter"), abs=2e-3)


def test_sft_without_an_engine_warns_of_its_export(base, tmp_path, capsys):
    rows = write_rows(tmp_path / "chats.jsonl", [{"prompt": "say 1", "response": "1"}])
    sft = {"algorithm.name": "sft", "data.train": rows, "trainer.output_dir": tmp_path / "run"}
    train(configure(base, sft | BF16 | {"model.lora.rank": 2, "optimizer.lr": 1e-5}))
    assert logged(tmp_path) == [None, None]
    assert f"rounds away {share_lost(base, tmp_path / 'run/adapter'):.0%} of" in capsys.readouterr().out


def test_full_training_has_no_such_metric_and_sends_every_tensor(base, settings, tmp_path):
    train(configure(base, settings | STILL))
    [row] = read_rows(tmp_path / "run/metrics.jsonl")
    assert "mismatch/merge_error" not in row
    assert row["perf/sync_bytes"] == sum(each.nbytes for each in stored_tensors(base).values())


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"tp": 2, "ep": 2}, {"pp": 2, "tp": 2, "etp": 2}], ids=str)
def test_four_ranks_count_each_weight_once(base, settings, tmp_path, parallel):
    adapter = adapter_of_size(base, tmp_path / "adapter", 1.5e-3)
    own = {"model.path": base, "model.lora.path": adapter, "parallel": parallel}
    words = [ROOT / "scripts/torchrun.sh", 4, BASE_CONFIG, *as_overrides(settings | BF16 | STILL | own)]
    result = run(on_loopback(*words))
    assert result.returncode == 0, result.stderr
    assert logged(tmp_path) == pytest.approx([share_lost(base, adapter)], abs=2e-3)


@pytest.mark.parametrize(("error_at", "warned_at"), [(lambda step: 0.95, 23), (lambda step: 1 - step / 150, None)])
def test_the_warning_waits_for_a_new_adapter_to_grow(error_at, warned_at):
    monitor = HealthMonitor()
    others = {"train/skipped": 0, "train/updates": 1, "prompts/retired": 0, "prompts/trained": 1}
    warnings = {}
    for step in range(1, 40):
        monitor.observe(others | {"step": step, "mismatch/merge_error": error_at(step)})
        for finding in monitor.findings():
            warnings.setdefault(finding.cause, step)
    assert warnings.get("merge_error") == warned_at


@pytest.mark.parametrize(
    ("changes", "warns"), [({}, True), ({"optimizer.lr": 1e-4}, False), ({"model.dtype": "float32"}, False)]
)
def test_the_rate_of_full_training_draws_a_warning(changes, warns):
    config = configure("unused", BF16 | {"model.lora.rank": 2} | changes)
    assert any("low for LoRA" in warning for warning in config_warnings(config)) == warns
