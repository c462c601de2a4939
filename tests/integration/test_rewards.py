"""Sums of rewards, votes, and the worker processes."""

import os
import shutil
import sys
from subprocess import Popen

import psutil
import pytest

from megatron_rl.utils.errors import TrainingError
from tests.support.harness import REWARDS, command, environment, read_rows, scored, wait_until, write_rows

MOODY = """
import os, sys, time
def grade(response, row):
    print("chatter")
    if response == "hang":
        open(row["flag"], "w").write(str(os.getpid()))
        sum(range(10**13))  # No signal handler can run in here.
    if response == "die":
        os._exit(3)
    return eval(response)
"""


@pytest.fixture
def moody(tmp_path):
    (tmp_path / "mine.py").write_text(MOODY)
    return f"{tmp_path}/mine.py:grade"


def test_parts_are_weighted_and_each_is_shown(tmp_path, tiny_model):
    responses = ["<think>1</think><answer>7</answer>", "1 2 3 4 5 say say 7", "8 " * 19]
    rows = [{"answer": 7, "response": text} for text in responses] + [{"answer": 7, "response": "7", "truncated": True}]
    plus = "reward.plus=[{name: format, weight: 0.5}, repetition, overlong, {name: length, weight: 0.1}]"
    settings = ["reward.weight=2", "reward.truncated=-3", "reward.overlong_buffer=4", "rollout.max_new_tokens=10"]
    lines = scored(tmp_path, rows, plus, *settings, f"model.path={tiny_model('llama')}", key=None)
    assert lines[1]["parts"] == {"math": 1, "format": 0, "repetition": 0, "overlong": -0.5, "length": -0.8}
    assert [line["reward"] for line in lines] == pytest.approx([2.5 - 0.01, 2 - 0.5 - 0.08, -1 - 1 - 0.19, -3])


def test_the_commonest_answer_of_a_prompt_wins_and_the_first_breaks_a_tie(tmp_path):
    votes = [
        ("p", "3"),
        ("q", "8"),
        ("p", "\\boxed{\\frac12}"),
        ("p", "It is 0.5"),
        ("q", "9"),
        *[("q", "no idea")] * 3,
    ]
    rows = [{"prompt": prompt, "response": response} for prompt, response in [*votes, ("r", "?")]]
    assert scored(tmp_path, rows, "--reward", "majority") == [0, 1, 1, 1, 0, 0, 0, 0, 0]


def test_all_responses_vote_and_only_some_train(trained, settings, tmp_path):
    write_rows(settings["data.train"], [{"prompt": "say 1"}])
    reward = {"reward.name": "majority", "reward.majority_keep": 3, "reward.plus": f"{REWARDS}:low_numbers"}
    step = trained(reward | {"rollout": {"group_size": 8, "save": True, "max_new_tokens": 2}})[0]
    saved = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    assert (step["rollout/samples"], len(saved), step["reward/failed"]) == (16, 6, 0)
    assert step["reward/parts/majority"] >= 1 / 8
    assert step["reward/mean"] == pytest.approx(step["reward/parts/majority"] + step["reward/parts/low_numbers"])
    assert [row["reward"] for row in saved] == pytest.approx([sum(row["parts"].values()) for row in saved])


def test_thinking_that_the_template_opens_must_be_closed(trained, tiny_model, settings, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }} <think>\n")
    changes = {"model.path": folder, "reward.name": "majority", "rollout": {"save": True, "max_new_tokens": 1}}
    assert trained(changes)[0]["reward/mean"] == 0
    assert all(row["response"].startswith("<think>") for row in read_rows(tmp_path / "run/rollouts/step_000001.jsonl"))


def test_failures_are_told_from_wrong_answers_and_the_rest_are_graded(tmp_path, moody):
    faults = {
        "hang": "did not answer within reward.timeout_seconds=2, and was killed",
        "die": "its process died, with code 3",
        "row['x']": "raised KeyError: 'x'",
        "sys.exit()": "raised SystemExit",
        "None": "returned None",
        "'1'": "returned '1'",
        "float('nan')": "returned nan",
    }
    responses = [*faults, "0", "row.pop('n')", "row.pop('n')"]
    rows = [{"response": response, "n": 4, "flag": str(tmp_path / "flag")} for response in responses]
    options = ["reward.timeout_seconds=2", "reward.workers=1", "reward.max_failures=1"]
    lines = scored(tmp_path, rows, "--reward", moody, *options, key=None)
    for number, (line, message) in enumerate(zip(lines, faults.values(), strict=False), 1):
        assert f"scored.jsonl, line {number}: " in line["error"]
        assert message in line["error"]
    assert [(line["reward"], "error" in line) for line in lines[-3:]] == [(0, False), (4, False), (4, False)]
    assert not psutil.pid_exists(int((tmp_path / "flag").read_text()))


def test_a_hung_worker_ends_with_a_killed_driver(tmp_path, moody):
    flag = tmp_path / "flag"
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "hang", "flag": str(flag)}])
    with Popen([sys.executable, "-m", "megatron_rl", "score", rows, "--reward", moody], env=environment()) as driver:
        wait_until(lambda: flag.exists() and flag.read_text())
        worker = psutil.Process(int(flag.read_text()))
        assert worker.pid not in (driver.pid, os.getpid())
        driver.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == "zombie", 30)


def test_rare_failures_get_their_groups_lowest_score_and_frequent_ones_stop_the_run(trained, tmp_path):
    (tmp_path / "odd.py").write_text("def grade(text, row):\n    return 5 + len(text) % 3 / (len(text) % 5 > 0)\n")
    changes = {"reward.name": f"{tmp_path}/odd.py:grade", "rollout": {"save": True, "group_size": 16}}
    step = trained(changes | {"reward.max_failures": 0.5})[0]
    saved = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    failed = [row for row in saved if len(row["response"]) % 5 == 0]
    assert failed == [row for row in saved if row.get("grader_failed")]
    assert step["reward/failed"] == len(failed) / 32 > 0
    assert {row["reward"] for row in failed} == {5}
    with pytest.raises(TrainingError, match=r"more than reward.max_failures=0.05 allows.*ZeroDivisionError"):
        trained(changes | {"reward.max_failures": 0.05, "trainer.steps": 9, "trainer.output_dir": tmp_path / "b"})


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        ({"prompt": "x", "response": ""}, "auto", "line 1: no answer as text or a number in prompt, response"),
        ({"answer": "1", "response": ""}, "code", "line 1: no tests in answer, response"),
        ({"answer": "1", "response": ""}, "choice", "is no letter"),
        ({"answer": "1"}, "math", "line 1: no text in response"),
        ({"answer": "1", "response": "", "grader": "os:system"}, "auto", "grader is os:system, and should be one of"),
        ({"answer": "1", "response": ""}, "length", "needs a model"),
        ({"response": ""}, f"{REWARDS}:low", "has no function low. It defines: "),
        ({"response": ""}, "nowhere:grade", "importing nowhere raised ModuleNotFoundError"),
    ],
)
def test_what_cannot_be_graded_is_refused(tmp_path, row, reward, message):
    result = command("score", write_rows(tmp_path / "rows.jsonl", [row]), "--reward", reward)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
