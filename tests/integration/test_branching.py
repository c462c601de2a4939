"""A checkpoint as `model.path`."""

import json
import shutil
import tarfile

import pytest

from megatron_rl.checkpoints.export import export
from megatron_rl.launch.slurm import job_script
from megatron_rl.trainer.job import train
from moe.errors import InputError
from tests.integration.test_formats import ARCHIVES
from tests.integration.test_resume import SHARD, contents, flip_a_bit
from tests.support.forked import training_codes
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    as_overrides,
    assert_same_run,
    assert_same_weights,
    command,
    configure,
    scored,
    write_rows,
)
from tests.support.references import stored_tensors

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def first_run(tiny_model, tmp_path_factory):
    """An upcycled stage in bf16 with a frozen embedding, and the fp32 export of its checkpoint."""
    folder = tmp_path_factory.mktemp("first")
    changes = {
        "model": {"upcycle": {}, "dtype": "bfloat16", "freeze": ["*embed*"]},
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": "say 1"}]),
        "reward.name": f"{REWARDS}:low_numbers",
        "stages": [{"name": "only", "trainer": {"steps": 1}}],
        "optimizer.lr": 0.01,
        "trainer.output_dir": folder / "source",
    }
    train(configure(tiny_model("llama"), changes))
    export(folder / "source", folder / "exported", "float32", best=False)
    return folder


@pytest.fixture
def checkpoint(first_run, tmp_path, monkeypatch):
    """As a user would give it: by a relative path."""
    shutil.copytree(first_run / "source", tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    return "source/stages/1-only/checkpoints/step_000001"


def test_a_branch_trains_as_the_export_does_and_outlives_its_source(first_run, checkpoint, settings, tmp_path, capsys):
    common = settings | {"algorithm.kl_coef": 0.1, "optimizer.lr": 0.01}
    train(configure(first_run / "exported", common | {"trainer.output_dir": tmp_path / "expected"}))
    before = contents(tmp_path / "source")
    common |= {"model.upcycle": {}}  # The first run's config still has it.
    train(configure(checkpoint, common | {"trainer.steps": 1}))
    assert contents(tmp_path / "source") == before
    shutil.rmtree(tmp_path / "source")
    for _ in range(2):
        train(configure(checkpoint, common))
    assert "already finished" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", tmp_path / "expected")
    assert not list(tmp_path.glob("run/*/branched-from"))[1:]
    assert command("plan", tmp_path / "run/config.yaml").returncode == 0


@pytest.mark.parametrize("layout", [{"optimizer.offload": True}, {"parallel": {"tp": 2, "etp": 2}}], ids=str)
def test_a_branch_in_bf16_keeps_the_master_weights(first_run, checkpoint, settings, tmp_path, layout):
    """On two ranks. As replicas, each has a range of the optimizer's state that ends inside a parameter."""
    changes = layout | {"model.dtype": "bfloat16", "trainer.steps": 0}
    assert training_codes(configure(checkpoint, settings | changes), ranks=2) == {0}
    export(tmp_path / "run", tmp_path / "masters", "float32", best=False)
    expected = stored_tensors(first_run / "exported")
    assert not expected["lm_head.weight"].bfloat16().float().equal(expected["lm_head.weight"])
    assert_same_weights(stored_tensors(tmp_path / "masters"), expected)


def test_a_checkpoint_of_format_1_branches(settings, tmp_path):
    with tarfile.open(ARCHIVES / "1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    train(configure(tmp_path / "old/run/checkpoints/step_000002", settings | {"trainer.steps": 0}))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "old/run/hf"))


def test_a_queued_job_with_stages_outlives_its_source(first_run, checkpoint, settings, tmp_path, monkeypatch):
    changes = settings | {"stages": [{"name": "a"}, {"name": "b"}], "trainer.steps": 0}
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 7\n")
    (tmp_path / "sbatch").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        arguments = ["submit", BASE_CONFIG, *as_overrides(changes | {"model.path": checkpoint})]
        assert command(*arguments, "--dry-run").returncode == 0
        assert not (tmp_path / "run").exists()
        assert command(*arguments).returncode == 0
    in_container = changes | {"slurm.image": "/image.sif"}
    assert "step_000001:" not in job_script(configure(checkpoint, in_container), tmp_path)
    shutil.rmtree(tmp_path / "source")
    assert f"{tmp_path}/source:" not in job_script(configure(checkpoint, in_container), tmp_path)
    train(configure(checkpoint, changes))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(first_run / "exported"))


def test_other_commands_take_a_checkpoint(first_run, checkpoint, settings, tmp_path):
    model = f"model.path={checkpoint}"
    assert json.loads(command("plan", BASE_CONFIG, model, "--json").stdout)["run"]["fits"]
    rows = [{"prompt": "say 1", "answer": "1", "response": "<think> 2 </think> <answer> 1 </answer>"}]
    assert "longest usable prompt" in command("data", "check", write_rows(tmp_path / "one.jsonl", rows), model).stdout
    rlpr = ["--reward", "rlpr", "model.dtype=float32", "reward.rlpr.debias=false"]
    assert scored(tmp_path, rows, *rlpr, model) == scored(tmp_path, rows, *rlpr, f"model.path={first_run}/exported")
    held_out = settings | {"data.eval": settings["data.train"], "evaluation.max_prompts": 2}
    result = command("eval", BASE_CONFIG, model, *as_overrides(held_out))
    assert (result.returncode, (tmp_path / "run/starting-model").exists()) == (0, False)


def test_what_cannot_start_a_branch_is_refused_and_changes_nothing(checkpoint, settings, tmp_path):
    flip_a_bit(tmp_path / checkpoint / SHARD)
    before = contents(tmp_path)
    for model, output, message in [
        ("source", "run", f"holds a run. Name .*source/hf, .*{checkpoint}"),
        (checkpoint.replace("000001", "000009"), "run", f"does not exist. The run has .*{checkpoint}"),
        (checkpoint, "source", "starts a new run, which cannot share"),
        (checkpoint, "source/stages/1-only", "starts a new run, which cannot share"),
        (checkpoint, f"{checkpoint}/inside", "starts a new run, which cannot share"),
        (checkpoint, "run", "step_000001 is damaged: .*fails its checksum"),
    ]:
        with pytest.raises(InputError, match=message):
            train(configure(model, settings | {"trainer.output_dir": output}))
    assert contents(tmp_path) == before


def test_a_branch_does_not_resume_from_other_weights(checkpoint, settings, tmp_path):
    train(configure(checkpoint, settings | {"trainer.steps": 1, "optimizer.lr": 0.01}))
    other = shutil.copytree(tmp_path / "run/checkpoints/step_000001", tmp_path / "other")
    before = contents(tmp_path / "run")
    with pytest.raises(
        InputError, match=r"trained with model\.path=(?s:.*)also add model\.path=\S*run/checkpoints/step"
    ):
        train(configure(other, settings))
    assert contents(tmp_path / "run") == before
