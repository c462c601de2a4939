"""The quickstart's config. `tests/integration/test_real_models.py` trains it."""

import re
from collections import Counter

import pytest
import torch

from megatron_rl.config import load_config
from megatron_rl.data.largest import largest_rows
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.trainer.job import train
from tests.support.harness import as_overrides, read_rows


@pytest.mark.parametrize(("on_gpu", "native_bf16"), [(False, False), (False, True), (True, True)])
def test_every_machine_trains_it_in_fp32(on_gpu, native_bf16):
    """In bf16 its reward stays flat, since the updates are too small to change most weights."""
    hardware = Hardware(on_gpu=on_gpu, native_bf16=native_bf16)
    assert hardware.dtype(load_config("quickstart").model.dtype) == torch.float32


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_finished_run_of_the_first_release_goes_on(tiny_model, tmp_path, dtype):
    """Its quickstart was `quickstart-sums` with no warm-up, 14 steps, and the dtype that the machine preferred."""
    small = {
        "model.path": tiny_model("llama"),
        "data.eval": None,
        "algorithm.token_budget": 16,
        "rollout": {"prompts": 1, "max_new_tokens": 2},
        "trainer": {"threads": 1, "output_dir": str(tmp_path)},
    }
    earlier = {"model.dtype": dtype, "optimizer.warmup_updates": 0, "trainer.steps": 14}
    train(load_config("quickstart-sums", as_overrides(small) + as_overrides(earlier)))
    before = read_rows(tmp_path / "metrics.jsonl")
    config = load_config("quickstart-sums", as_overrides(small))
    train(config)
    after = read_rows(tmp_path / "metrics.jsonl")
    assert after[:14] == before
    assert after[-1]["step"] == config.trainer.steps


def test_its_answers_are_right_and_no_three_numbers_are_in_two_splits():
    sets = {}
    for split in ("train", "validation", "held-out"):
        rows = largest_rows(split)
        asked = [[int(each) for each in re.findall(r"\d+", row["messages"][0]["content"])] for row in rows]
        assert [row["answer"] for row in rows] == [str(sorted(numbers)[2]) for numbers in asked]
        # Always naming the number in one place must score no better than a guess.
        places = Counter(numbers.index(max(numbers)) for numbers in asked)
        assert max(places.values()) < 0.42 * len(rows)
        sets[split] = set(map(frozenset, asked))
    assert len(set.union(*sets.values())) == sum(map(len, sets.values()))
