"""RLPR against a direct computation with transformers."""

import json
import shutil
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.config import load_config
from megatron_rl.trainer.job import train
from tests.support.chat_formats import GEMMA
from tests.support.forked import forked_ranks
from tests.support.harness import as_overrides, assert_same_run, configure, read_rows, scored, write_rows

REFERENCES = {"say 1": "a b", "say 2": "12 a", "say 3": "b"}
TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its tokens take the space before them, so that a reference's tokens depend on what precedes it."""
    folder = shutil.copytree(tiny_model("qwen3_moe", vocab_size=20), tmp_path_factory.mktemp("rlpr") / "model")
    pieces = ["<unk>", "<s>", "</s>", *"say123b", "Ġ", "Ġa", "Ġb", "12", "Ċ", "Ġ1"]
    merges = [("Ġ", "a"), ("Ġ", "b"), ("1", "2"), ("Ġ", "1")]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(["<think>", "</think>", "<answer>", "</answer>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "<s>{{ messages[-1].content }}</s>"
    tokenizer.save_pretrained(folder)
    return folder


def direct(folder, temperature=TEMPERATURE):
    """The whole text goes through transformers at once."""
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    @torch.no_grad()
    def mean_probability(prompt, before, reference, after=""):
        head = f"<s>{prompt}</s>{before}"
        encoded = tokenizer(head + reference + after, add_special_tokens=False, return_offsets_mapping=True)
        ids, span = encoded["input_ids"], set(range(len(head), len(head + reference)))
        chances = (network(torch.tensor([ids])).logits[0] / temperature).softmax(-1)
        places = [n for n, offsets in enumerate(encoded["offset_mapping"]) if span & set(range(*offsets))]
        return statistics.fmean(chances[n - 1, ids[n]].item() for n in places)

    return mean_probability


@pytest.mark.parametrize("coef", [0.1, -1])
def test_each_part_of_the_reward(model, tmp_path, coef):
    loop = "a b_a b a " * 12
    # The response, the text before the reference, its format, and its repetition.
    cases = [
        ("<think>a</think><answer>3</answer> b", "<think>a</think><answer> ", 1, 0),
        ("<think>b 1</think>\n<answer>\n3</answer>", "<think>b 1</think>\n<answer>\n", 1, 0),
        ("a<think>b</think><answer> 3</answer>", "a<think>b</think><answer> ", 0, 0),
        ("<think>b</think><answer>", "<think>b</think><answer> ", 0, 0),
        (f"<think>a</think><answer>{loop}</answer>", "<think>a</think><answer> ", 1, -1),
        (f"<answer>{loop}</answer>", None, 0, -1),
        ("<think>a</think><answer>1</answer><answer>2</answer>", None, 0, 0),
        ("</think><think><answer>1</answer>", None, 0, 0),
        (f"<think>{'a' * 600}</think><answer>1</answer>", None, 1, 0),
    ]
    chance, rows, expected, gains = direct(model), [], [], []
    for prompt, reference in REFERENCES.items():
        for response, before, form, repetition in cases:
            rows.append({"prompt": prompt, "answer": reference, "response": response})
            p = chance(prompt, before, reference, " </answer></s>") if before else 0
            gains.append(gain := max(0, p - chance(prompt, " ", reference)))
            reward = 0.9 * gain + 0.1 * form if coef > 0 else gain if form else -1
            expected.append(reward + repetition * bool(reward))
    settings = [f"model.path={model}", f"rollout.temperature={TEMPERATURE}", f"reward.rlpr.format_coef={coef}"]
    assert scored(tmp_path, rows, "--reward", "rlpr", "model.dtype=float32", *settings) == pytest.approx(
        expected, abs=1e-6
    )
    assert sum(gain > 0.005 for gain in gains) >= 3


def test_the_baseline_and_the_repetition_penalty_can_be_turned_off(model, tmp_path):
    rows = [{"prompt": "say 3", "answer": "b", "response": f"<think>a</think><answer>{'a b_a b a ' * 12}</answer>"}]
    settings = [f"model.path={model}", "model.dtype=float32", "reward.rlpr={debias: false, repetition_penalty: false}"]
    chance = direct(model, 1)("say 3", "<think>a</think><answer> ", "b", " </answer></s>")
    assert scored(tmp_path, rows, "--reward", "rlpr", *settings) == pytest.approx([0.9 * chance + 0.1], abs=1e-6)


@pytest.fixture
def recipe(tmp_path):
    rows = write_rows(tmp_path / "rlpr.jsonl", [{"prompt": p, "answer": answer} for p, answer in REFERENCES.items()])
    rollout = {"prompts": 3, "group_size": 16, "max_new_tokens": 14, "temperature": TEMPERATURE, "save": True}
    return {
        "data": {"train": str(rows), "shuffle": False},
        "reward": {"name": "rlpr", "think_tags": False},
        "rollout": rollout,
        "router.replay": "rollout",
        "optimizer": {"name": "sgd", "lr": 0.3},
    }


@pytest.mark.parametrize("parallel", [{}, {"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.long
def test_training_scores_with_the_current_actor_against_the_starting_one(model, recipe, tmp_path, parallel):
    for steps in (1, 2):  # The second resumes.
        config = configure(
            model, recipe | {"parallel": parallel, "trainer": {"steps": steps, "output_dir": str(tmp_path)}}
        )
        with forked_ranks(config, 2 if parallel else 1) as ranks:
            for rank in ranks:
                rank.join(300)
                assert rank.exitcode == 0
    start, checked = direct(model), 0
    for step, chance in ((1, start), (2, direct(tmp_path / "hf-step-1"))):
        for row in read_rows(tmp_path / f"rollouts/step_00000{step}.jsonl"):
            (prompt, reference), text, p = list(REFERENCES.items())[row["group"] % 3], row["response"], 0
            if text.count("<answer>") == 1:
                reasoning, tag, rest = text.partition("<answer>")
                p = chance(
                    prompt, reasoning + tag + (rest[: len(rest) - len(rest.lstrip())] or " "), reference, " </answer>"
                )
            assert row["parts"]["rlpr_probability"] == pytest.approx(p, abs=2e-6)
            assert row["parts"]["rlpr_gain"] == pytest.approx(max(0, p - start(prompt, " ", reference)), abs=2e-6)
            checked += step == 2 and row["parts"]["rlpr_gain"] > 0
    assert checked >= 2


@pytest.mark.long
def test_the_filter_and_the_baselines_resume(model, recipe, tmp_path):
    recipe["rollout"] |= {"mode": "partial", "group_size": 6}
    recipe |= {"algorithm": {"filter": "std", "std_beta": 0.9, "normalizer": "token"}, "optimizer": {"lr": 1e-3}}
    for name, steps in (("run", 8), ("run", 13), ("unbroken", 13)):
        train(configure(model, recipe | {"trainer": {"steps": steps, "output_dir": str(tmp_path / name)}}))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    filtered = [row["prompts/filtered"] for row in read_rows(tmp_path / "run/metrics.jsonl")]
    assert filtered[9] == 0 < filtered[12]


@pytest.mark.long
def test_the_gemma_recipe_runs_on_rows_with_a_system_message(tiny_model, tmp_path, monkeypatch):
    """With few tokens and a low cap on logits, a random model often writes an answer tag and ends its turn."""
    monkeypatch.setenv("USED_MODEL", "no_api")  # The recipe would otherwise look for a judge.
    words = ["<unk>", "<eos>", *GEMMA["special"], "user", "model", "Q", "7", "<answer>", "</answer>"]
    gemma = tiny_model("gemma2", vocab_size=len(words), eos_token_id=1, final_logit_softcapping=0.5)
    folder = shutil.copytree(gemma, tmp_path / "model")
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:5])
    backend.add_tokens(words[-2:])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": true}')
    (folder / "chat_template.jinja").write_text(GEMMA["chat_template"])
    messages = [{"role": "system", "content": "7 7"}, {"role": "user", "content": "Q"}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": messages, "reward_model": {"ground_truth": "7"}}])
    on_a_cpu = {
        "model": {"path": str(folder), "dtype": "float32", "backend": "torch"},
        "parallel.tp": 1,
        "data": {"train": str(rows), "max_prompt_tokens": 64},
        "rollout": {"engine": "embedded", "engines": 1, "prompts": 4, "max_new_tokens": 12, "save": True},
        "reward.workers": 1,
        "trainer": {"steps": 1, "threads": 1, "output_dir": str(tmp_path / "run")},
    }
    train(load_config("rlpr-gemma", as_overrides(on_a_cpu)))

    instruction = "Reason step by step, and put the final answer between <answer> and </answer>."
    prompt = backend.encode(f"<bos><start_of_turn>user Q {instruction}<end_of_turn><start_of_turn>model").ids
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    samples = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    for sample in samples:
        *body, last = (words[token] for token in sample["response_ids"])
        assert sample["prompt_ids"] == prompt
        assert not {"<eos>", "<end_of_turn>"} & set(body)
        assert sample["truncated"] == (last not in ("<eos>", "<end_of_turn>"))
        expected = 0
        if sample["response"].count("<answer>") == 1:
            reasoning = backend.encode(sample["response"].partition("<answer>")[0] + "<answer>").ids
            logits = network(torch.tensor([prompt + reasoning])).logits[0, -1]
            expected = (logits / 0.6).softmax(-1)[words.index("7")].item()
        assert sample["parts"]["rlpr_probability"] == pytest.approx(expected, abs=1e-5)
    assert any(sample["parts"]["rlpr_probability"] for sample in samples)
    assert any(sample["response_ids"][-1] == words.index("<end_of_turn>") for sample in samples)
    assert json.loads((tmp_path / "run/hf/generation_config.json").read_text())["eos_token_id"] == [1, 4]


def test_the_std_filter_follows_its_published_schedule():
    spread, rng = (
        GroupFilter(configure("none", {"algorithm": {"filter": "std", "std_beta": 0.9}}).algorithm),
        np.random.default_rng(0),
    )
    history, ema = [], None
    for step in range(1, 30):
        rewards = (rng.random((8, 4)) * rng.random((8, 1)) * step).tolist()
        groups = [[SimpleNamespace(reward=reward) for reward in group] for group in rewards]
        if step >= 11:
            ema = statistics.fmean(history[5:10]) if step == 11 else 0.99 * ema + 0.01 * history[-1]
        stds = [*map(statistics.stdev, rewards)]
        assert [*map(spread.passes, groups)] == [ema is None or std >= 0.9 * ema for std in stds]
        assert spread.observe(groups)["filter/threshold"] == pytest.approx(0.9 * (ema or 0))
        history.append(statistics.fmean(stds))
