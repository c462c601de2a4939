"""Published models, from the hub. These take minutes and up to 20 GiB each: `scripts/test.sh -m slow`."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from statistics import fmean

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.opening import open_model
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling, write_upcycled
from moe.weights import Part
from rollout.types import Sample
from tests.support.harness import ROOT, TRAIN, as_overrides, configure, read_rows, run, start_policy
from tests.support.references import Transformers, load_reference, response_logprobs

pytestmark = pytest.mark.slow
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLIES = ["The sum of 12 and 30 is 42, because 12 plus 30 makes 42.", "Paris is the capital of France, on the Seine."]


def test_granite_trains_with_two_expert_ranks(tmp_path):
    settings = {
        "model": {"path": GRANITE, "upcycle": None, "dtype": "float32"},
        "model.freeze": ["*embed*", "*layers.?.*", "*layers.1?.*"],  # All but the last four layers.
        "parallel.ep": 2,
        "reward": {"name": f"{ROOT}/tests/support/toy_rewards.py:distinct_letters", "truncated": None},
        "data.eval": None,
        "rollout": {"prompts": 2, "group_size": 4, "max_new_tokens": 8},
        "algorithm.token_budget": 48,
        "trainer": {"steps": 3, "output_dir": str(tmp_path)},
    }
    # To the quickstart's own questions, Granite always gives the same reply, so its rewards would tie.
    command, peak = [ROOT / "scripts/torchrun.sh", 2, "quickstart-sums", *as_overrides(settings)], 0
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, command, timeout=1800)
        while not wait([job], 1).done:
            with suppress(psutil.Error):
                peak = max(peak, sum(child.memory_full_info().pss for child in psutil.Process().children(True)))
    assert job.result().returncode == 0, job.result().stderr
    print(f"peak {peak / 2**30:.1f} GiB")
    assert 5 < peak / 2**30 < 24
    for step in read_rows(tmp_path / "metrics.jsonl"):
        assert (step["train/tokens"], step["train/skipped"]) == (48, 0)
        assert step["mismatch/kl"] < 1e-6
    before, after = WeightReader(open_model(GRANITE)), WeightReader(open_model(tmp_path / "hf"))
    for layer, trained in ((19, False), (20, True)):
        for experts in (range(16), range(16, 32)):
            parts = [Part("expert_down", layer, expert) for expert in experts]
            assert any((before.read(part) != after.read(part)).any() for part in parts) == trained


@pytest.mark.parametrize(
    ("launcher", "override"),
    [
        *((TRAIN, f"trainer.seed={seed}") for seed in range(3)),
        ([ROOT / "scripts/torchrun.sh", 2], "parallel.ep=2"),
        (TRAIN, "rollout.engine=sglang"),
        (TRAIN, "rollout.mode=partial"),
        (TRAIN, "rollout={mode: async, max_staleness: 1}"),
    ],
)
def test_the_quickstart_learns(tmp_path, launcher, override):
    result = run([*launcher, "quickstart", override, f"trainer.output_dir={tmp_path}"], timeout=1800)
    assert result.returncode == 0, result.stderr
    start, *steps = read_rows(tmp_path / "metrics.jsonl")
    assert steps[-1]["eval/accuracy"] > max(0.6, start["eval/accuracy"] + 0.15)
    if override.startswith("trainer.seed"):
        rewards = [step["reward/mean"] for step in steps]
        assert fmean(rewards[-3:]) - fmean(rewards[:3]) >= 0.3
        assert not (tmp_path / "guard.jsonl").exists()
    if override == "trainer.seed=0":
        assert_answers_in_transformers(tmp_path / "hf")


@torch.no_grad()
def assert_answers_in_transformers(folder):
    """A padded batch of questions gets short replies, each the one that the plain Ling would give alone."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, padding_side="left")
    system = {"role": "system", "content": "Answer briefly."}
    opening = {"role": "assistant", "content": "The largest is"}
    lists = ("3, 8 or 4", "14, 52 or 37", "12, 9 or 65")
    chats = [[system, {"role": "user", "content": f"Which is the largest: {each}?"}, opening] for each in lists]
    batch = tokenizer.apply_chat_template(chats, continue_final_message=True, padding=True, return_tensors="pt")
    output = model.generate(
        **batch, max_new_tokens=16, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    reference = load_reference(folder)
    for row, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"], strict=True)):
        prompt = ids[mask == 1]
        reply = output.sequences[row, len(ids) :]
        assert tokenizer.eos_token_id in reply
        reply = reply[: reply.tolist().index(tokenizer.eos_token_id) + 1]
        expected = reference(torch.cat([prompt, reply[:-1]]))[0][len(prompt) - 1 :]
        actual = torch.stack(output.logits, 1)[row, : len(reply)]
        print(f"{tokenizer.decode(reply)!r}: largest difference {(actual - expected).abs().max():.1e}")
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        assert torch.equal(reply, expected.argmax(-1))


# Last, since this process keeps the memory that it has used.
@pytest.mark.parametrize(("source", "upcycled"), [(SMOL, False), (SMOL, True), (GRANITE, False)])
def test_log_probs_match_transformers(source, upcycled, tmp_path):
    encode = AutoTokenizer.from_pretrained(source).encode
    prompt = np.array(encode("Tell me one thing that is true.\n"), np.int32)
    samples = [Sample(0, prompt, np.array(encode(reply), np.int32), 0.0) for reply in REPLIES]
    reference = Transformers(source)
    expected = np.concatenate([response_logprobs(reference, prompt, sample.response_ids) for sample in samples])
    del reference
    gc.collect()
    if upcycled:
        moe = plan_upcycling(open_model(source), tmp_path / "moe", experts=4, top_k=2)
        write_upcycled(open_model(source), moe, seed=0)
    policy = start_policy(configure(moe.path if upcycled else source, {"model.freeze": ["*layers*"]}))
    actual = np.concatenate(policy.log_probs(samples))
    print(f"largest difference {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
