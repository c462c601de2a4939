"""What every engine must do. It runs on the embedded engine and on a real SGLang server."""

from contextlib import closing

import numpy as np
import pytest
import torch

from megatron_rl.algorithms.weighting import weigh
from megatron_rl.hardware import local_device
from megatron_rl.launch.group import InProcess
from megatron_rl.launch.worker import Worker
from moe.errors import EngineError
from moe.folder import open_model
from rollout.embedded import EmbeddedEngine
from rollout.types import Request, Sampling
from tests import tiny
from tests.engines import attach
from tests.harness import configure, start_policy
from tests.references import load_reference, response_logprobs
from tests.tiny import STOPS, interleaved_requests

EXPERT = "model.layers.2.mlp.experts.7.up_proj.weight"


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3_moe_all_routed")


@pytest.fixture
def workers(folder):
    with closing(InProcess(Worker(configure(folder)))) as workers:
        workers.worker.connect()
        yield workers


@pytest.fixture
def policy(folder, workers, monkeypatch):
    monkeypatch.setattr("megatron_rl.actor.weights.BUCKET_BYTES", 100_000)
    policy = start_policy(configure(folder, {"optimizer.lr": 0.02}), workers)
    assert len(policy.weights()) > 4
    return policy


@pytest.fixture(params=["embedded", "sglang"])
def empty_engine(request, folder, policy, tmp_path):
    if request.param == "embedded":
        model = open_model(folder)
        yield EmbeddedEngine(model.architecture, model.table, local_device(), torch.float32)
    else:
        with closing(attach(request.getfixturevalue("sglang_server"), folder, tmp_path)) as engine:
            yield engine


@pytest.fixture
def engine(empty_engine, policy):
    empty_engine.load_weights(policy.weights())
    return empty_engine


def largest_error(folder, requests, completions, temperature):
    reference = load_reference(folder)
    return max(
        np.abs(done.logprobs - response_logprobs(reference, request.prompt_ids, done.ids, temperature)).max()
        for request, done in zip(requests, completions, strict=True)
    )


def test_responses_stop_where_told_and_carry_their_log_probs(engine, folder):
    requests = interleaved_requests()
    completions = engine.generate(requests, Sampling(30, 1.3, STOPS))
    assert len({len(done.ids) for done in completions}) > 4
    assert {done.truncated for done in completions} == {True, False}
    assert len({done.ids.tobytes() for done in completions}) == len(requests)
    for done in completions:
        assert not STOPS & set(done.ids[:-1])
        assert len(done.ids) == 30 if done.truncated else done.ids[-1] in STOPS
    assert largest_error(folder, requests, completions, 1.3) < 1e-4


def test_greedy_decoding_matches_transformers(engine, folder):
    requests = [Request(np.array([5, 17, 900, 4], np.int32), 0)]
    [done] = engine.generate(requests, Sampling(10, 0.0, frozenset({tiny.EOS})))
    expected = load_reference(folder).model.generate(torch.tensor([[5, 17, 900, 4]]), max_new_tokens=10)
    assert done.ids.tolist() == expected[0, 4:].tolist()
    assert largest_error(folder, requests, [done], 1.0) < 1e-4


@pytest.mark.parametrize("stops", [frozenset(), frozenset({999})])
def test_the_models_end_token_stops_nothing_unless_listed(empty_engine, policy, workers, tmp_path, stops):
    workers.worker.actor._stages[0].module.output_layer.weight.data[tiny.EOS] *= 4
    policy.export(tmp_path / "hf")
    empty_engine.load_weights(policy.weights())
    requests = interleaved_requests()
    completions = empty_engine.generate(requests, Sampling(8, 0.0, stops))
    assert any(tiny.EOS in done.ids[:-1] for done in completions)
    assert all(len(done.ids) == 8 or done.ids[-1] in stops for done in completions)
    assert largest_error(tmp_path / "hf", requests, completions, 1.0) < 1e-4


def test_new_weights_take_effect_on_prompts_seen_before(engine, policy, folder, tmp_path):
    requests, sampling = interleaved_requests(), Sampling(3, 0.7)
    engine.generate(requests, sampling)
    policy.update(weigh(tiny.random_samples(), configure(folder).algorithm))
    engine.load_weights(policy.weights())
    completions = engine.generate(requests, sampling)
    policy.export(tmp_path / "hf")
    assert largest_error(tmp_path / "hf", requests, completions, 0.7) < 1e-4
    assert largest_error(folder, requests, completions, 0.7) > 0.1


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda name, tensor: [], f"did not receive {EXPERT}"),
        (lambda name, tensor: [("stray", tensor)], "did not expect stray"),
        (lambda name, tensor: [(name, tensor[1:])], f"did not expect {EXPERT} with shape"),
    ],
    ids=["missing", "unknown", "misshapen"],
)
def test_a_faulty_stream_is_refused_by_name_and_stops_generation(engine, policy, workers, folder, tamper, message):
    stream, requests = workers.worker.actor._stream, interleaved_requests()[:2]
    honest = stream.bucket
    stream.bucket = lambda n: [new for old in honest(n) for new in (tamper(*old) if old[0] == EXPERT else [old])]
    with pytest.raises(EngineError, match=message):
        engine.load_weights(policy.weights())
    with pytest.raises(EngineError, match="no complete set"):
        engine.generate(requests, Sampling(1, 1.0))
    stream.bucket = honest
    engine.load_weights(policy.weights())
    assert largest_error(folder, requests, engine.generate(requests, Sampling(2, 1.0)), 1.0) < 1e-4
