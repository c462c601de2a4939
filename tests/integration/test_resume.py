"""Checkpoints of runs in this process: resuming, refusing, damage, pruning and export."""

import json
import pickle
import re
import shutil
import zipfile
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_rl.checkpoints.export import export
from megatron_rl.checkpoints.files import manifest_of
from megatron_rl.checkpoints.state import read_header, read_parts, write_state
from megatron_rl.experience.generated import GeneratedRollouts
from megatron_rl.trainer.checkpoint_writer import CheckpointWriter
from megatron_rl.trainer.evaluation.evaluator import EvaluationResult
from megatron_rl.utils.errors import RoutesLostError, TrainingError
from moe.errors import InputError
from tests.support.forked import forked_cli
from tests.support.harness import REWARDS, assert_same_run, assert_same_weights, read_rows, write_rows
from tests.support.references import load_reference, response_logprobs, stored_tensors

pytestmark = pytest.mark.long

MOVING = {"optimizer.lr": 0.01, "optimizer.warmup_updates": 3, "trainer.save_every": 1, "rollout.save": True}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken_runs():
    """The folders of runs that nothing interrupted, which tests with the same settings share."""
    return {}


@pytest.fixture
def finishes_as_unbroken(trained, settings, unbroken_runs, tmp_path):
    def check(changes, family="qwen3_moe"):
        whole = MOVING | changes | {"trainer.steps": 4}
        trained(whole, family)
        key = repr((whole, family, settings["reward.name"]))
        if key not in unbroken_runs:
            trained(whole | {"trainer.output_dir": tmp_path / "unbroken"}, family)
            unbroken_runs[key] = tmp_path / "unbroken"
        assert_same_run(tmp_path / "run", unbroken_runs[key])

    return check


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ling_2", {"model.dtype": "bfloat16", "algorithm.kl_coef": 0.1, "router.balance_coef": 1}),
        ("granite_moe", {"model.freeze": ["*embed*", "*layers.0.*"], "algorithm.token_budget": 70}),
        ("llama", {"model.upcycle": {}, "optimizer.name": "sgd"}),
    ],
)
def test_a_finished_run_goes_on_with_more_steps(trained, finishes_as_unbroken, tmp_path, family, changes):
    changes = changes | {"trainer.threads": 2}  # A sum's order could depend on the threads.
    trained(MOVING | changes, family)
    earlier = stored_tensors(tmp_path / "run/hf")
    assert export(tmp_path / "run", tmp_path / "exported", None, best=False).name == "step_000002"
    assert_same_weights(stored_tensors(tmp_path / "exported"), earlier)
    finishes_as_unbroken(changes, family)
    assert_same_weights(stored_tensors(tmp_path / "run/hf-step-2"), earlier)


def test_an_error_saves_the_pool_and_the_mended_run_goes_on(trained, finishes_as_unbroken, settings, tmp_path):
    settings["reward.name"] = f"{REWARDS}:fails_in_third_step"  # Only once.
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        trained(MOVING | {"trainer.steps": 4, "trainer.save_every": 0})
    assert len(read_parts(tmp_path / "run/checkpoints/step_000002")["source"]["pool"]["groups"]) == 2
    finishes_as_unbroken({})


def test_a_step_whose_evaluation_failed_gets_it_on_resuming(trained, finishes_as_unbroken, settings, tmp_path):
    held_out = {"data.eval": settings["data.train"], "evaluation.max_prompts": 5, "trainer.eval_every": 1}
    settings["reward.name"] = f"{REWARDS}:fails_in_third_step"
    with pytest.raises(TrainingError):
        trained(MOVING | held_out)
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0]
    finishes_as_unbroken(held_out)
    assert not (tmp_path / "run/superseded").exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def plant_code(checkpoint):
    """With the checksums made to fit."""
    plant = type("Plant", (), {"__reduce__": lambda _: (Path.touch, (checkpoint.parents[2] / "planted",))})
    (checkpoint / "tensors/.metadata").write_bytes(pickle.dumps(plant()))
    header = read_header(checkpoint)
    header.files |= manifest_of(checkpoint, [checkpoint / "tensors/.metadata"])
    write_state(checkpoint, header, read_parts(checkpoint))


SHARD = "tensors/__0_0.distcp"
DAMAGE = {
    "has 1000 bytes": lambda at: (at / SHARD).write_bytes((at / SHARD).read_bytes()[:1000]),
    "fails its checksum": lambda at: flip_a_bit(at / SHARD),
    "metadata cannot be read": lambda at: (at / "tensors/.metadata").unlink(),
    "state.zip cannot be read": lambda at: flip_a_bit(at / "state.zip"),
    "refers to pathlib": plant_code,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(trained, finishes_as_unbroken, tmp_path, capsys, message):
    first = trained(MOVING)
    DAMAGE[message](tmp_path / "run/checkpoints/step_000002")
    finishes_as_unbroken({})
    output = capsys.readouterr().out
    assert re.search(f"Warning: The checkpoint .*step_000002 is damaged: .*{message}", output)
    assert "Resuming after step 1" in output
    assert (tmp_path / "run/checkpoints/step_000002.damaged-1").is_dir()
    assert read_rows(tmp_path / "run/superseded/1/metrics.jsonl") == first[1:]
    assert not (tmp_path / "planted").exists()


def test_a_run_with_only_damaged_checkpoints_is_not_restarted(trained, tmp_path):
    trained(MOVING)
    for checkpoint in (tmp_path / "run/checkpoints").iterdir():
        flip_a_bit(checkpoint / SHARD)
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match="all its checkpoints are damaged"):
        trained(MOVING | {"trainer.steps": 3})
    assert contents(tmp_path / "run") == before


def test_a_run_killed_before_its_first_checkpoint_starts_over_aloud(trained, finishes_as_unbroken, tmp_path, capsys):
    first = trained(MOVING)
    for lost in ("checkpoints", "hf"):
        shutil.rmtree(tmp_path / "run" / lost)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    with pytest.raises(InputError, match=r"data\.instruction=None"):
        trained(MOVING | {"data.instruction": "briefly"})
    finishes_as_unbroken({})
    assert "Warning: This run had made 2 steps, and goes on from the start" in capsys.readouterr().out
    assert [*map(json.loads, (tmp_path / "run/superseded/1/metrics.jsonl").read_text().splitlines()[:2])] == first
    assert len(list((tmp_path / "run/superseded/1/rollouts").iterdir())) == 2


def test_unsound_changes_are_refused_by_name_and_change_nothing(trained, tiny_model, settings, tmp_path):
    trained(MOVING)
    before, other = contents(tmp_path / "run"), write_rows(tmp_path / "other.jsonl", [{"prompt": "say 1"}])
    changes = {"trainer.seed": 1, "optimizer.name": "sgd", "rollout.group_size": 2}
    changes |= {"model.path": tiny_model("ling_2"), "data.train": other, "data.system_prompt": "briefly"}
    for key, value in (changes | {"router.freeze": True, "trainer.steps": 1}).items():
        with pytest.raises(InputError, match=f"already holds a run.* {key}="):
            trained(MOVING | {"trainer.steps": 3, key: value})
    with pytest.raises(InputError, match=r"has finished 2 steps, with optimizer\.lr=0\.01 \(this config has 0\.02\)"):
        trained(MOVING | {"optimizer.lr": 0.02})
    settings["data.train"].write_text(other.read_text())
    with pytest.raises(InputError, match=r"the content of data\.train has changed"):
        trained(MOVING | {"trainer.steps": 3})
    assert contents(tmp_path / "run") == before


def test_changed_answers_are_refused_and_other_changed_fields_are_named(trained, settings, tmp_path, capsys):
    def write(answer, note):
        write_rows(settings["data.train"], [{"prompt": "say 1", "answer": answer, "other": "3", "note": note}])

    write("1", "first")
    trained(MOVING)
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match=r"trained with data\.answer_field=None \(this config has other"):
        trained(MOVING | {"trainer.steps": 3, "data.answer_field": "other"})
    write("2", "first")
    with pytest.raises(InputError, match=r"the answers or tests in data\.train have changed"):
        trained(MOVING | {"trainer.steps": 3})
    assert contents(tmp_path / "run") == before
    write(1, "second")
    assert len(trained(MOVING | {"trainer.steps": 3})) == 3
    assert "other fields of its rows have changed" in capsys.readouterr().out


def test_a_changed_reference_that_is_not_text_is_refused_too(trained, settings):
    write_rows(settings["data.train"], [{"prompt": "say 1", "reward_model": {"ground_truth": {"target": 2}}}])
    trained()
    write_rows(settings["data.train"], [{"prompt": "say 1", "reward_model": {"ground_truth": {"target": 7}}}])
    with pytest.raises(InputError, match="the answers or tests"):
        trained({"trainer.steps": 3})


def test_a_resumed_run_gets_past_a_step_whose_one_row_fails(trained, settings, tmp_path):
    (tmp_path / "odd.py").write_text("def grade(text, row):\n    return len(text) / row['size']\n")
    write_rows(settings["data.train"], [{"prompt": f"say {size}", "size": size} for size in (1, 0, 2)])
    changes = {"reward.name": f"{tmp_path}/odd.py:grade", "reward.max_failures": 0.5, "data.shuffle": False}
    for steps in (1, 3):
        metrics = trained(changes | {"rollout.prompts": 1, "trainer.steps": steps})
    assert [row["reward/failed"] for row in metrics] == [0, 1, 0]


def test_a_run_takes_other_data_if_it_is_told_to_and_grades_no_old_response_by_it(trained, settings, tmp_path):
    partial = {"rollout": {"mode": "partial", "pool_size": 24, "stop_token_ids": list(range(0, 1000, 7)), "save": True}}
    *_, before = trained(partial)
    write_rows(settings["data.train"], [{"prompt": "plus 77"}])
    with pytest.raises(InputError, match=r"add data\.may_change=true"):
        trained(partial | {"trainer.steps": 3})
    *_, after = trained(partial | {"trainer.steps": 3, "data.may_change": True})
    assert after["prompts/retired"] == before["prompts/retired"] + before["prompts/in_pool"] > 0
    saved = read_rows(tmp_path / "run/rollouts/step_000003.jsonl")
    assert {row["prompt"] for row in saved} == {"<s> user plus 77 </s> assistant"}


def test_new_sampling_settings_hold_for_every_token_after_a_resume(trained, tiny_model, tmp_path):
    rollout = {"mode": "partial", "pool_size": 24, "max_new_tokens": 12, "stop_token_ids": list(range(0, 1000, 7))}
    common = {"rollout.save": True, "optimizer.lr": 0}
    *_, before = trained(common | {"rollout": rollout})
    assert before["prompts/in_pool"] > 0
    *_, after = trained(common | {"rollout": rollout | {"temperature": 0.5, "max_new_tokens": 4}, "trainer.steps": 3})
    assert (after["prompts/retired"], after["rollout/staleness"], after["mismatch/max"] < 1e-4) == (0, 0, True)
    reference = load_reference(tiny_model("qwen3_moe"))
    saved = read_rows(tmp_path / "run/rollouts/step_000003.jsonl")
    assert min(row["group"] for row in saved) < before["prompts/drawn"]
    for row in saved:
        expected = response_logprobs(reference, row["prompt_ids"], row["response_ids"], 0.5)
        assert (len(expected) <= 4, row["logprobs"]) == (True, pytest.approx(expected, abs=1e-4))


def test_a_run_moves_with_its_files_and_takes_sound_changes(trained, tiny_model, settings, tmp_path, capsys):
    trained(MOVING)
    moved = {"model.path": shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "model"), "trainer.steps": 3}
    moved |= {"data.train": shutil.copy(settings["data.train"], tmp_path / "moved.jsonl")}
    moved |= {"trainer.output_dir": (tmp_path / "run").rename(tmp_path / "elsewhere")}
    *_, last = trained(MOVING | moved | {"optimizer.lr": 0.02, "algorithm.kl_coef": 0.1, "rollout.max_new_tokens": 9})
    assert (last["step"], last["train/lr"], last["prompts/drawn"], last["train/kl"] > 0) == (3, 0.02, 6, True)
    assert "optimizer.lr=0.01 (this config has 0.02)" in capsys.readouterr().out


def test_a_newer_format_is_refused_and_not_taken_for_damage(trained, tmp_path):
    trained(MOVING)
    with zipfile.ZipFile(tmp_path / "run/checkpoints/step_000002/state.zip", "w") as archive:
        archive.writestr("header.json", '{"format": 99}')
    with pytest.raises(InputError, match="has format 99"):
        trained(MOVING | {"trainer.steps": 3})


def test_the_last_few_and_the_best_are_kept(trained, settings, tmp_path, monkeypatch):
    scores = iter([0.9, 0.1, 0.2, 0.6, 0.3, 0.6, 0.4, 0.5, 0.2])
    evaluation = "megatron_rl.trainer.evaluation.evaluator.Evaluator.evaluate"
    monkeypatch.setattr(evaluation, lambda *_: EvaluationResult({"eval/accuracy": next(scores), "eval/reward": 0}, {}))
    changes = {"optimizer.lr": 0.01, "data.eval": settings["data.train"]}
    trained(changes | {"trainer": {"steps": 8, "eval_every": 1, "save_every": 2}})
    assert sorted(int(path.name[5:]) for path in (tmp_path / "run/checkpoints").iterdir()) == [3, 6, 8]
    result = forked_cli("export", tmp_path / "run", tmp_path / "best", "--best", "--dtype", "bfloat16")
    assert (result.returncode, result.stderr) == (0, "")
    trained({"optimizer.lr": 0.01, "trainer.steps": 3, "trainer.output_dir": tmp_path / "three"})
    expected = {name: each.to(torch.bfloat16) for name, each in stored_tensors(tmp_path / "three/hf").items()}
    assert_same_weights(stored_tensors(tmp_path / "best"), expected)
    assert load_reference(tmp_path / "best").weights
    assert (tmp_path / "best/tokenizer.json").exists()


@pytest.mark.parametrize(("minutes", "saved"), [(1e-9, 3), (60, 1)])
def test_saving_by_the_clock(trained, tmp_path, minutes, saved):
    trained({"trainer": {"steps": 3, "save_minutes": minutes, "keep_checkpoints": 3}})
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == saved


def test_export_says_what_is_wrong(trained, tmp_path):
    trained(MOVING)
    flip_a_bit(tmp_path / "run/checkpoints/step_000002" / SHARD)
    for source, target, best, message in [
        ("nowhere", "new", False, "neither a checkpoint nor a run folder"),
        ("run", "run/hf", False, "already exists"),
        ("run", "new", True, "was evaluated"),
        ("run/checkpoints/step_000002", "new", False, "is damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            export(tmp_path / source, tmp_path / target, None, best)
    assert export(tmp_path / "run", tmp_path / "new", None, False).name == "step_000001"


def test_a_template_that_prints_the_date_resumes_on_another_day(trained, tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%j') | int * 'say ' }}{{ messages[-1].content }}")
    changes = MOVING | {
        "model.path": model,
        "rollout.mode": "partial",
        "rollout.pool_size": 24,
        "router.replay": "rollout",
    }
    for day in (1, 2):
        today = SimpleNamespace(now=lambda day=day: datetime(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
        trained(changes | {"trainer.steps": 4 * day - 3})
    lengths = [len(read_rows(tmp_path / f"run/rollouts/step_00000{step}.jsonl")[0]["prompt_ids"]) for step in (1, 2, 5)]
    assert lengths == [3, 3, 4]  # Groups in the pool keep the prompts that they were sampled with.


def test_a_folder_from_before_checkpoints_is_not_restarted(trained, tmp_path, capsys):
    trained({"trainer.save_every": 0})
    shutil.rmtree(tmp_path / "run/checkpoints")
    trained()
    assert "already finished" in capsys.readouterr().out
    (tmp_path / "run/hf").rename(tmp_path / "run/hf-step-2")
    with pytest.raises(InputError, match=r"start from model\.path=.*hf-step-2"):
        trained({"trainer.steps": 5})


def test_a_shard_that_the_driver_cannot_see_fails_the_save(trained, tmp_path, monkeypatch, capsys):
    trained({"trainer.keep_checkpoints": 1})
    honest = CheckpointWriter._publish

    def without_the_shard(writer, draft, results):
        (draft.path / SHARD).unlink()
        honest(writer, draft, results)

    monkeypatch.setattr(CheckpointWriter, "_publish", without_the_shard)
    trained({"trainer.keep_checkpoints": 1, "trainer.steps": 3})
    assert "All nodes must share the run folder" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]


def test_a_save_that_hangs_meets_its_deadline(trained, monkeypatch):
    trained({"trainer.steps": 0})
    monkeypatch.setattr("megatron_rl.actor.async_save.AsyncSave.is_done", lambda _: False)
    with pytest.raises(TrainingError, match=r"rank 0 did not write .* within trainer\.timeout_seconds=0\.5"):
        trained({"trainer.timeout_seconds": 0.5})


def test_lost_routes_cost_no_step_when_the_checkpoint_in_the_making_needs_them(trained, tmp_path, monkeypatch):
    collect = GeneratedRollouts.collect

    def lose_routes_in_third_step(rollouts, step, poll_interrupts):
        if step == 3:
            raise RoutesLostError("the reader died")
        return collect(rollouts, step, poll_interrupts)

    def write_without_routes(checkpoint, header, parts):
        if parts["source"]["pool"]["groups"]:
            raise RoutesLostError("its routes are gone")
        write_state(checkpoint, header, parts)

    monkeypatch.setattr(GeneratedRollouts, "collect", lose_routes_in_third_step)
    monkeypatch.setattr("megatron_rl.trainer.checkpoint_writer.write_state", write_without_routes)
    with pytest.raises(RoutesLostError, match="the reader died"):
        trained({"rollout.mode": "async", "trainer.steps": 9, "trainer.save_every": 2})
    source = read_parts(tmp_path / "run/checkpoints/step_000002")["source"]
    in_pool = read_rows(tmp_path / "run/metrics.jsonl")[-1]["prompts/in_pool"]
    assert source["prompts"]["retired"] == in_pool > 0
