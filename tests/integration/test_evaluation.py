"""Benchmark figures, and evaluation on its own."""

import json
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers

from megatron_rl.rewards.rubric import Reward
from megatron_rl.trainer.evaluation.statistics import estimate, figures, pass_at
from tests.support.harness import BASE_CONFIG, as_overrides, command, read_rows, write_rows


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right in range(7):
        for k in range(1, 7):
            subsets = combinations([True] * right + [False] * (6 - right), k)
            assert pass_at(k, right, 6) == pytest.approx(fmean(map(any, subsets)))


def test_figures_of_a_worked_example():
    answers = [["7", "7", "8"], ["8", "7", None], [None, None, "7"], ["8", "8", "8"]]
    found = figures([[Reward(float(answer == "7"), answer=answer) for answer in each] for each in answers])
    expected = {
        "avg@3": 4 / 12,
        "pass@1": 4 / 12,
        "pass@2": (1 + 2 / 3 + 2 / 3) / 4,
        "pass@3": 3 / 4,
        "majority@3": 0.5,
    }
    assert {name: each.value for name, each in found.items()} == pytest.approx(expected)
    # Newcombe (1998), for 81 of 263 and 0 of 20.
    assert estimate([1] * 81 + [0] * 182, 1)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert estimate([0] * 20, 1)[1:] == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.4), (5, 5)])
def test_intervals_cover_the_truth_however_alike_a_problems_samples_are(a, b):
    rng = np.random.default_rng(0)
    intervals = [estimate((rng.binomial(16, rng.beta(a, b, 30)) / 16).tolist(), 16) for _ in range(1000)]
    assert 0.92 < fmean(each.low <= a / (a + b) <= each.high for each in intervals) < 0.98


def succeed(*arguments):
    result = command(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_any_model_is_evaluated_by_benchmark_with_no_config(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tiny_model("qwen3_moe")
    network, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )

    def greedy(prompt):
        return tokenizer.decode(network(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].argmax())

    known = [{"prompt": f"say {n}", "answer": greedy(f"say {n}")} for n in range(12)]
    known = [row for row in known if row["answer"].isdigit()][:4]
    write_rows(tmp_path / "half_Avg4.jsonl", [*known[:2], *({**row, "answer": "-1"} for row in known[2:])])
    write_rows(tmp_path / "all.jsonl", [row | {"data_source": "[bold]"} for row in known[:3]])
    options = [
        folder,
        "data.eval=[half_Avg4.jsonl, all.jsonl]",
        "data.chat_template=false",
        "evaluation.max_new_tokens=1",
    ]
    assert "[bold]" in succeed("eval", *options, "model.dtype=float32")
    [metrics] = read_rows(tmp_path / "runs/eval/metrics.jsonl")
    assert (metrics["eval/half_Avg4/avg@1"], metrics["eval/[bold]/majority@1"], metrics["eval/accuracy"]) == (
        0.5,
        1,
        5 / 7,
    )

    succeed("eval", *options, "evaluation.temperature=0.1")
    responses = read_rows(tmp_path / "runs/eval/eval/alone_2/responses.jsonl")
    results = json.loads((tmp_path / "runs/eval/eval/alone_2/results.json").read_text())["half_Avg4"]
    assert [row["sample"] for row in responses] == [0, 1, 2, 3] * 4 + [0] * 3
    assert results["figures"]["avg@4"]["value"] == fmean(row["response"] == row["answer"] for row in responses[:16]) > 0
    assert len({row["response"] for row in responses[:16]}) > 4
    assert len(read_rows(tmp_path / "runs/eval/eval/alone_1/responses.jsonl")) == 7


@pytest.mark.long
def test_val_only_takes_the_runs_checkpoint_and_changes_nothing_of_the_run(trained, tiny_model, settings, tmp_path):
    changes = {
        "data.eval": settings["data.train"],
        "optimizer.lr": 0.03,
        "evaluation": {"temperature": 1, "samples": 2},
    }
    changes |= {"model.upcycle": {}, "router.replay": "rollout", "trainer.save_every": 1}
    metrics, run = trained(changes, "llama"), tmp_path / "run"
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    same_command = [BASE_CONFIG, *as_overrides(settings | changes)]
    succeed("train", *same_command, f"model.path={tiny_model('llama')}", "+trainer.val_only=True")
    succeed("eval", run, "evaluation.checkpoint=none")
    succeed("eval", *same_command, f"model.path={run / 'hf'}")
    succeed("eval", run / "checkpoints/step_000001")
    succeed("eval", *same_command, f"model.path={tiny_model('qwen3')}")

    def texts(name):
        return [row["response"] for row in read_rows(run / f"eval/{name}/responses.jsonl")]

    assert texts("alone_1") == texts("alone_3") == texts("step_000002")
    assert texts("alone_2") == texts("step_000000")
    assert len({tuple(texts(f"alone_{number}")) for number in (1, 2, 4, 5)}) == 4
    assert json.loads((run / "eval/alone_1/results.json").read_text())["rows"]["reward"] == metrics[-1]["eval/reward"]
    assert {path: path.read_bytes() for path in before} == before


def test_a_run_may_start_where_a_model_was_only_evaluated(trained, settings, tmp_path):
    held_out = {"data.eval": settings["data.train"]}
    [alone] = trained(held_out | {"trainer.val_only": True})
    assert not (tmp_path / "run/hf").exists()
    assert trained(held_out)[0]["eval/reward"] == alone["eval/reward"]
