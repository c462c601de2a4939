"""A run that cannot learn says why, on the screen, in its folder and in its report."""

import html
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


def causes_after_one_step(answers_of_row, reference_field):
    """Eight rows. A response is right if it gives the row's value in `reference_field`."""
    problems, groups = {}, []
    for number in range(8):
        row = {"level": 3, "working": f"It follows.\n#### {number + 10}"}
        reference = str(row[reference_field]).split()[-1]
        problems[number] = Problem("line 1", [], [reference], row, answer_field=reference_field)
        groups.append([])
        for member, answer in enumerate(map(str, answers_of_row(number))):
            ids, score = np.array([member], np.int32), float(answer == reference)
            groups[-1].append(Sample(number, ids, ids, score, parts={"math": score}, extracted=answer))
    diagnosis = Diagnosis(max_new_tokens=9)
    diagnosis.observe(groups, problems, has_advantage=False)
    return dict(diagnosis.findings(run_has_ended=False))


def test_answers_that_match_another_field_are_noticed_in_the_first_step():
    found = causes_after_one_step(lambda number: [number + 10, number + 10, number, 99], "level")
    assert list(found) == ["answer_field"]
    assert "Of 32 responses, 1 match the reference in the field level, but 16 match the field working" in str(found)


def test_wrong_answers_that_match_another_field_by_chance_are_not():
    assert causes_after_one_step(lambda number: [number + 10, 3, 3, 99], "working") == {}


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
