"""Every family, in the trainer and in the engine, against an independent implementation."""

import json

import numpy as np
import pytest

from rollout.types import Request, Sampling
from tests.support import tiny
from tests.support.harness import assert_same_weights, configure, embedded_engine, snapshot, start_policy
from tests.support.references import load_reference, response_logprobs, stored_tensors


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


def test_bf16_export_keeps_the_selection_bias_in_fp32(tiny_model, tmp_path):
    folder = tiny_model("ling_2")
    start_policy(configure(folder, {"model.dtype": "bfloat16"})).export(tmp_path / "hf")
    expected = {
        name: each if "expert_bias" in name else each.bfloat16() for name, each in stored_tensors(folder).items()
    }
    assert_same_weights(stored_tensors(tmp_path / "hf"), expected)
