"""The experiments run for too long to be tests. These check their settings, their held-out sets and their measures."""

import json

import pytest

import megatron_rl
from benchmarks.experiments import brorl, c3po, collapse, real_learning
from benchmarks.experiments.runs import run_jobs
from benchmarks.experiments.sorting import Sorting
from tests.support.harness import read_rows, write_rows


def test_every_setting_is_a_valid_config(tmp_path):
    task = Sorting(tmp_path)
    every = [
        *(collapse.SCHEDULE | each for each in collapse.SETTINGS.values()),
        *(brorl.WARM_UP | each for each in brorl.SETTINGS.values()),
        *(c3po.SHARED | each | {"stages": c3po.stages(task)} for each in c3po.SETTINGS.values()),
    ]
    configs = [megatron_rl.load_config(task.settings(tmp_path / "run", 1) | each) for each in every]
    assert len({config.model_dump_json() for config in configs}) == len(every)


def test_brorls_settings_draw_equal_samples(tmp_path):
    for settings in brorl.SETTINGS.values():
        config = megatron_rl.load_config(Sorting(tmp_path).settings(tmp_path / "run", 1) | settings)
        assert config.trainer.steps * config.rollout.prompts * config.rollout.group_size == 16_384


def test_no_held_out_answer_is_trained_on(tmp_path):
    task = Sorting(tmp_path)
    # Strings this short repeat, so a split by chance would put most answers on both sides.
    trained = read_rows(task.write_prompts(tmp_path / "train.jsonl", 3000, 3, 4))
    held_out = read_rows(task.write_prompts(tmp_path / "held-out.jsonl", 300, 3, 4, held_out=True))
    assert len(held_out) == 300
    assert not {row["answer"] for row in trained} & {row["answer"] for row in held_out}
    assert all(list(row["answer"]) == sorted(row["prompt"]) for row in trained + held_out)


def test_form_and_correctness_are_scored_apart(tmp_path):
    question = [{"role": "user", "content": "Which is the largest: 12, 70 or 31?"}]
    replies = [
        ("The largest is 70.", False),
        ("The largest is 70", False),
        ("The largest is 12.", False),  # Well-formed and wrong. The rest are not well-formed.
        ("The largest is 71.", False),
        ("The largest is 70. Or 31.", False),
        ("The largest is 70", True),
    ]
    records = [{"messages": question, "response": text, "truncated": is_cut} for text, is_cut in replies]
    write_rows(tmp_path / "responses.jsonl", records)
    assert real_learning.scores(tmp_path) == {"well_formed": 3 / 6, "right": 2 / 3}


@pytest.mark.parametrize(
    ("rewards", "step"),
    [
        ([0.8] * 10 + [0.5] * 10, 13),  # Three low steps of eight take the mean down by 0.1125.
        ([0.8] * 10 + [0.1] + [0.8] * 10, None),
        ([step / 20 for step in range(20)], None),
    ],
)
def test_the_step_at_which_a_reward_has_fallen(rewards, step):
    assert collapse.step_of_fall([{"reward/mean": reward} for reward in rewards]) == step


def test_an_alarm_is_in_time_only_before_the_fall():
    alarms = [5, 20, 30, None, 7, None, None]
    falls = [20, 20, 20, 20, None, None, None]
    assert collapse.tally(alarms, falls) == ["1 of 4", "1 of 3"]


def name_of_run(folder):
    return {"name": folder.name}


def test_a_finished_job_is_not_run_again(tmp_path):
    (tmp_path / "plain-grpo-1.json").write_text(json.dumps({"accuracy": 0.25}))
    results = run_jobs(tmp_path, {("Plain GRPO", seed): name_of_run for seed in (1, 2)}, at_once=1)
    assert results == {("Plain GRPO", 1): {"accuracy": 0.25}, ("Plain GRPO", 2): {"name": "plain-grpo-2"}}


@pytest.mark.long
def test_each_rank_reports_its_time_in_each_update(tmp_path):
    task = Sorting(tmp_path)
    task.write_prompts(tmp_path / "train.jsonl", 50, 3, 4)
    tiny = {"model.path": "builtin:tiny-moe", "trainer.steps": 3}
    seconds = c3po.train_on_ranks(task.settings(tmp_path / "run", 1) | c3po.SHARED | tiny)
    whole_updates = [row["time/train"] for row in megatron_rl.Run(tmp_path / "run").metrics]
    assert [len(rank) for rank in seconds] == [3, 3]
    assert all(0 < own < whole for own, whole in zip(seconds[0], whole_updates, strict=True))
