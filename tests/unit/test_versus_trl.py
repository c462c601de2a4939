"""The benchmark gives both trainers the same work, and counts it rightly."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.workloads import WORKLOADS, Job, Workload, read_rows, reward, summarize
from moe.scratch import write_random_model

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def versus_trl(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import versus_trl

    return versus_trl


@pytest.mark.parametrize(
    ("response", "expected"),
    [("3 x 400 = $1,200.", 1), ("It is 1200.0", 1), ("1200, less 5", 0), ("-1200", 0), ("No idea.", 0)],
)
def test_the_reward_reads_the_last_number(response, expected):
    assert reward(response, {"answer": "1200"}) == expected


def test_gsm8k_problems_keep_their_order_and_only_their_final_answers(versus_trl, tmp_path):
    problems = [{"question": f"What is {n} thousand?", "answer": f"Add 3 zeros.\n#### {n},000"} for n in (7, 2, 5)]
    source = tmp_path / "train.jsonl"
    source.write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    versus_trl.write_gsm8k_prompts(source, tmp_path / "prompts.jsonl", 2)
    rows = read_rows(tmp_path / "prompts.jsonl")
    assert [(row["number"], row["answer"]) for row in rows] == [(0, "7000"), (1, "2000")]
    with pytest.raises(SystemExit, match="has 3 problems"):
        versus_trl.write_gsm8k_prompts(source, tmp_path / "prompts.jsonl", 4)


def test_gsm8k_is_left_out_without_its_file(versus_trl, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["versus_trl.py"])
    assert versus_trl.parse_arguments().workloads == ["shared_prompt", "long_tail", "moe"]
    assert "Leaving out gsm8k and gsm8k_lora" in capsys.readouterr().err


def test_every_gsm8k_step_counts_and_other_prompts_are_refused(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "short", Workload(1, 2, 0, [9, 9], is_gsm8k=True))
    job = Job("short", "ours", "", "", "float32", 1, 3, "", 1)
    responses = [
        [{"prompt": step, "length": 4, "reward": 0}, {"prompt": step, "length": step, "reward": int(step == 3)}]
        for step in (1, 2, 3)
    ]
    result = summarize(job, [1, 1, 7], {}, responses)
    assert (result["step_seconds"], result["tokens"], result["tied_share"]) == (3, [5, 6, 7], [1, 1, 0])
    with pytest.raises(AssertionError):
        summarize(job, [1, 1, 7], {}, responses[::-1])


@pytest.mark.long
@pytest.mark.parametrize("generation", ["static", "dynamic", "continuous"])
def test_trl_ends_responses_at_the_workloads_lengths(versus_trl, monkeypatch, tmp_path, generation):
    pytest.importorskip("trl")
    import trl_side

    monkeypatch.setitem(trl_side.WORKLOADS, "short", Workload(2, 2, 8, [3, 9, 1, 6]))
    shape = versus_trl.RANDOM_MOE | {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 1, "num_experts": 4}
    write_random_model(tmp_path / "model", torch.float32, **shape)
    versus_trl.write_prompts(str(tmp_path / "model"), tmp_path / "prompts.jsonl", 6, 8)
    job = trl_side.Job("short", "TRL", str(tmp_path / "model"), str(tmp_path), "float32", 1, 2, generation, 2)
    result = trl_side.time_trl(job)
    assert [[each["length"] for each in step] for step in result["responses"]] == [[3, 9, 1, 6]] * 2
