"""Every family, in the trainer and in the engine, against an independent implementation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from moe import families
from rollout.types import Request, Sample, Sampling
from tests.support import tiny
from tests.support.harness import (
    assert_same_weights,
    configure,
    embedded_engine,
    pack_every_matrix,
    snapshot,
    start_policy,
)
from tests.support.references import (
    load_reference,
    response_distributions,
    response_logprobs,
    routes_of,
    stored_tensors,
)


@pytest.fixture(params=tiny.FAMILIES)
def folder(request, tiny_model):
    return tiny_model(request.param, num_hidden_layers=11)


def test_trainer_log_probs_match(folder):
    samples = tiny.random_samples(groups=2, group_size=3, longest=90)
    policy, reference = start_policy(configure(folder, {"rollout.temperature": 0.8})), load_reference(folder)
    for sample, actual in zip(samples, policy.log_probs(samples), strict=True):
        expected = response_logprobs(reference, sample.prompt_ids, sample.response_ids, 0.8)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_engine_log_probs_match_after_a_weight_stream(folder):
    reference = load_reference(folder)
    engine = embedded_engine(folder)
    engine.load_weights(start_policy(configure(folder)).weights())
    requests = [Request(sample.prompt_ids, seed) for seed, sample in enumerate(tiny.random_samples(group_size=2))]
    for request, done in zip(requests, engine.generate(requests, Sampling(12, 0.8)), strict=True):
        expected = response_logprobs(reference, request.prompt_ids, done.ids, 0.8)
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)


def test_load_export_load_is_bit_exact(folder, tmp_path):
    start_policy(configure(folder)).export(tmp_path / "hf")
    assert_same_weights(stored_tensors(tmp_path / "hf"), stored_tensors(folder))
    assert_same_weights(snapshot(start_policy(configure(tmp_path / "hf"))), stored_tensors(folder))
    exported, original = (json.loads((each / "config.json").read_text()) for each in (tmp_path / "hf", folder))
    assert exported == original | {"dtype": "float32"}
    ids = torch.arange(3, 900, 41)
    assert torch.equal(load_reference(tmp_path / "hf")(ids)[0], load_reference(folder)(ids)[0])


def test_bf16_export_keeps_the_selection_bias_in_fp32(tiny_model, tmp_path):
    folder = tiny_model("ling_2")
    start_policy(configure(folder, {"model.dtype": "bfloat16"})).export(tmp_path / "hf")
    expected = {
        name: each if "expert_bias" in name else each.bfloat16() for name, each in stored_tensors(folder).items()
    }
    assert_same_weights(stored_tensors(tmp_path / "hf"), expected)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gpt_oss", "gemma2", "gemma3"])
def test_each_kind_of_cache_survives_long_prompts_late_arrivals_and_rows_that_end(
    tiny_model, monkeypatch, family, is_packed
):
    if is_packed:
        pack_every_matrix(monkeypatch)
    folder = tiny_model(family, max_position_embeddings=1024)
    reference = load_reference(folder)
    engine = embedded_engine(folder, max_batch=8)
    engine.load_weights([list(stored_tensors(folder).items())])
    long_prompt = np.random.default_rng(0).integers(1000, size=600, dtype=np.int32)
    requests = [Request(long_prompt, 0), *tiny.interleaved_requests()]
    completions = engine.generate(requests, Sampling(40, 1.0, frozenset(range(0, 1003, 9)), routes=True))
    assert min(len(done.ids) for done in completions) == 1
    for request, done in zip(requests, completions, strict=True):
        with torch.no_grad():
            expected, _, routing = response_distributions(reference, request.prompt_ids, done.ids)
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)
        if routing:
            np.testing.assert_array_equal(np.sort(done.routes), np.sort(routes_of(routing)))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gpt_oss", "gemma2", "olmoe"])
def test_in_bf16_both_sides_stay_near_the_reference(tiny_model, family):
    folder = tiny_model(family)
    reference = load_reference(folder)
    policy = start_policy(configure(folder, {"model.dtype": "bfloat16"}))
    engine = embedded_engine(folder, torch.bfloat16)
    engine.load_weights(policy.weights())
    prompts = [sample.prompt_ids for sample in tiny.random_samples(group_size=1)]
    completions = engine.generate([Request(prompt, 0) for prompt in prompts], Sampling(20, 1.0))
    samples = [
        Sample(n, prompt, done.ids, n % 2) for n, (prompt, done) in enumerate(zip(prompts, completions, strict=True))
    ]
    expected = np.concatenate([response_logprobs(reference, each.prompt_ids, each.response_ids) for each in samples])
    for logprobs in (policy.log_probs(samples), [done.logprobs for done in completions]):
        assert np.median(np.abs(np.concatenate(logprobs) - expected)) < 0.03
    metrics = policy.train(policy.compute_advantages(tiny.random_samples())[0]).metrics
    assert metrics["train/grad_norm"] > 0 == metrics["train/skipped"]


def test_a_familys_file_is_short():
    files = set(Path(families.__file__).parent.glob("[a-z]*.py"))
    assert [file.name for file in files if len(file.read_text().splitlines()) >= 60] == ["base.py"]
