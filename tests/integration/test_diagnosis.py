"""A run that cannot learn says why, on the screen, in its folder and in its report."""

import html
import random
import re
from statistics import fmean, stdev

import numpy as np
import pytest

from megatron_rl.data.problems import Problem
from megatron_rl.tracking.diagnosis import Diagnosis
from megatron_rl.utils.errors import TrainingError
from rollout.types import Sample
from tests.support.harness import REWARDS, command, read_rows, write_rows

DENSE = "llama_linear_rope"
SHORT = {"rollout.stop_token_ids": list(range(0, 1000, 2)), "rollout.max_new_tokens": 12}
BROKEN = {
    "no_right_answer": (
        SHORT | {"reward.name": "math", "data.answer_field": "id"},
        ["which is read from the field id", 'expects "row-', "set data.answer_field to one of: prompt, id, result"],
    ),
    "tied_rewards": (
        SHORT | {"reward.name": f"{REWARDS}:always_a_half"},
        ["every group's rewards have tied", "All 16 responses got a reward of 0.5"],
    ),
    "truncated": ({"rollout.stop_token_ids": []}, ["100% of the responses are cut off at rollout.max_new_tokens=6"]),
}


@pytest.fixture(autouse=True)
def rows(settings):
    rows = [{"prompt": f"say {n}", "id": f"row-{n}", "result": n, "data_source": "ab"[n % 2]} for n in range(4)]
    write_rows(settings["data.train"], [row | {"ability": "math"} for row in rows])


def warnings_of(run):
    path = run / "warnings.jsonl"
    return {row["cause"]: row["message"] for row in read_rows(path)} if path.exists() else {}


def warnings_in_report(run):
    """The text of each warning that stands above the report's first table, by its cause."""
    assert command("report", run).returncode == 0
    top = (run / "report.html").read_text().partition("<table")[0]
    found = re.findall(r'<details class="cause" data-cause="(\w+)" open>(.*?)</details>', top, re.DOTALL)
    return {cause: html.unescape(text) for cause, text in found}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_run_names_its_cause(trained, tmp_path, capsys, cause):
    changes, phrases = BROKEN[cause]
    trained(changes, DENSE)
    recorded = warnings_of(tmp_path / "run")
    assert recorded.keys() - {"tied_rewards"} == {cause} - {"tied_rewards"}
    screen = capsys.readouterr().out
    reported = warnings_in_report(tmp_path / "run")
    assert (reported.keys(), "at step 2" in reported[cause]) == (recorded.keys(), True)
    for phrase in phrases:
        assert (phrase in screen, phrase in recorded[cause], phrase in reported[cause]) == (True, True, True), phrase


def test_a_sound_run_gets_no_warning(trained, tmp_path, capsys):
    trained(SHORT | {"trainer.steps": 6, "rollout.group_size": 8}, DENSE)
    assert (warnings_of(tmp_path / "run"), "Warning" in capsys.readouterr().out) == ({}, False)
    assert warnings_in_report(tmp_path / "run") == {}


def test_a_run_whose_filter_drops_everything_names_the_cause_too(trained, tmp_path):
    with pytest.raises(TrainingError, match="all wrong"):
        trained(BROKEN["no_right_answer"][0] | {"algorithm.filter": "outcome"}, DENSE)
    assert list(warnings_of(tmp_path / "run")) == ["no_right_answer", "tied_rewards", "stopped"]
    assert list(warnings_in_report(tmp_path / "run")) == ["no_right_answer", "tied_rewards", "stopped"]


@pytest.mark.parametrize("changes", [{"algorithm.name": "ppo"}, {"reward.plus": "length"}], ids=["critic", "shaping"])
def test_a_reward_that_always_ties_is_named_though_something_else_gives_advantages(trained, tmp_path, changes):
    assert trained(BROKEN["tied_rewards"][0] | changes, DENSE)[-1]["train/grad_norm"] > 0
    assert "under the main reward" in warnings_of(tmp_path / "run")["tied_rewards"]


def test_a_corrected_run_that_starts_over_loses_the_old_warnings(trained, tmp_path):
    with pytest.raises(TrainingError, match="all wrong"):
        trained(BROKEN["no_right_answer"][0] | {"algorithm.filter": "outcome"}, DENSE)
    trained(SHORT | {"rollout.group_size": 8}, DENSE)
    assert (warnings_of(tmp_path / "run"), "stopped" in warnings_of(tmp_path / "run/superseded/1")) == ({}, True)


def first_complaint_about_the_field(seed, reference_field, skill):
    """A model that gives a row's result with a chance of `skill`, and else guesses a small number, as a level is."""
    rng, diagnosis = random.Random(seed), Diagnosis(max_new_tokens=9)
    for step in range(1, 31):
        problems, groups = {}, []
        for number in range(4):
            result, guess = rng.randrange(40), rng.randint(1, 6)
            row = {"level": rng.randint(1, 5), "working": f"It follows.\n#### {result}"}
            reference = str(row[reference_field]).split()[-1]
            problems[number] = Problem("line 1", [], [reference], row, answer_field=reference_field)
            groups.append([])
            for member in range(8):
                answer = str(result if rng.random() < skill else guess)
                ids, score = np.array([member], np.int32), float(answer == reference)
                groups[-1].append(Sample(number, ids, ids, score, parts={"math": score}, extracted=answer))
        diagnosis.observe(groups, problems, has_advantage=True)
        if message := dict(diagnosis.findings(run_has_ended=False)).get("answer_field"):
            return step, message
    return None, ""


@pytest.mark.parametrize("skill", [0.15, 0.8])
def test_answers_that_match_another_field_are_noticed(skill):
    for seed in range(10):
        step, message = first_complaint_about_the_field(seed, "level", skill)
        assert step and message.endswith("Set data.answer_field=working."), seed


@pytest.mark.parametrize("skill", [0, 0.02, 0.5])
def test_wrong_answers_that_match_another_field_by_chance_are_not(skill):
    assert [first_complaint_about_the_field(seed, "working", skill)[0] for seed in range(20)] == [None] * 20


def test_a_row_that_json_cannot_print_is_saved_as_a_note(trained, settings, tmp_path):
    settings["data.train"].write_text('{"prompt": "say 1", "huge": ' + "9" * 5000 + "}")
    trained({"rollout.save": True, "data.eval": settings["data.train"], "trainer.steps": 1}, DENSE)
    for name in ("rollouts/step_000001.jsonl", "eval/step_000000/responses.jsonl"):
        assert read_rows(tmp_path / "run" / name)[0]["row"]["huge"].startswith("[left out: see ")


def test_a_saved_rollout_has_its_row_prompt_answer_advantage_and_parts(trained, settings, tmp_path):
    rows = [{"prompt": f"say {n}", "answer": n, "tests_of_mine": "x" * 30_000, "gap": float("nan")} for n in range(2)]
    write_rows(settings["data.train"], rows)
    budget = {"algorithm": {"name": "c3po", "token_budget": 10}, "rollout.save": True, "reward.plus": "math"}
    trained(budget | {"trainer.steps": 1, "data.shuffle": False}, DENSE)
    saved = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    assert len(saved) == 8  # Only the first two are within the budget.
    for line in saved:
        number = line["group"]
        assert (line["prompt"], line["answer"]) == (f"<s> user say {number} </s> assistant", str(number))
        assert line["place"].endswith(f"rows.jsonl, line {number + 1}")
        note = f"[30,000 characters left out: see {line['place']}]"
        assert line["row"] == rows[number] | {"tests_of_mine": note, "gap": None}
        assert line["reward"] == pytest.approx(line["parts"]["low_numbers"] + line["parts"]["math"])
        rewards = [each["reward"] for each in saved if each["group"] == number]
        assert line["advantage"] == pytest.approx((line["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6))


def test_rewards_and_evaluation_are_split_by_data_source(trained, settings, tmp_path, capsys):
    held_out = {"data.eval": [{"path": str(settings["data.train"]), "name": "test"}], "evaluation.temperature": 1}
    _, step = trained(held_out | {"rollout": {"prompts": 4, "save": True}, "trainer.steps": 1}, DENSE)
    saved = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    evaluated = read_rows(tmp_path / "run/eval/step_000001/responses.jsonl")
    for name, numbers in {"a": "02", "b": "13"}.items():
        own = [line["reward"] for line in saved if line["row"]["id"][-1] in numbers]
        assert (step[f"data_source/{name}/samples"], step[f"data_source/{name}/reward"]) == (8, fmean(own))
        own = [line["reward"] for line in evaluated if line["messages"][0]["content"][-1] in numbers]
        assert step[f"eval/data_source/{name}/reward"] == fmean(own)

    # No response reaches 1, so its accuracy would say nothing.
    mean = f"{fmean(line['reward'] for line in evaluated):.3f}"
    screen = capsys.readouterr().out
    assert (f"held-out reward {mean}" in screen, "0.0%" in screen) == (True, False)
    table = command("eval", tmp_path / "run").stdout
    assert (f"mean reward  {mean}" in table, "0.0%" in table) == (True, False)
