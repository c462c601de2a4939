"""What every engine must do. It runs on the embedded engine and on a real SGLang server."""

import re
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.errors import EngineError
from rollout.buffer import RolloutBuffer
from rollout.sglang.checksums import randomize_weights
from rollout.sglang.client import Client, Server
from rollout.stop_strings import StopStrings
from rollout.types import Request, Sampling
from rollout.weight_source import FlatBucket
from tests.support import tiny
from tests.support.engines import attach
from tests.support.harness import (
    compute_advantages,
    configure,
    embedded_engine,
    pack_every_matrix,
    set_bucket_bytes,
    start_policy,
)
from tests.support.layout_runner import save
from tests.support.references import (
    load_reference,
    response_distributions,
    response_logprobs,
    routes_of,
    stored_tensors,
)
from tests.support.sampling_masks import assert_drawn_from, sets_of
from tests.support.tiny import STOPS, interleaved_requests
from tests.support.truncated_runs import assert_trains_the_truncated_policy

EXPERT = "model.layers.2.mlp.experts.7.up_proj.weight"
ATTENTION = {"model.lora": {"rank": 2, "targets": ["attention"]}}
PARTLY_TRAINED = {
    "attention": (ATTENTION, r"[qkvo]_proj"),
    "experts": ({"model.lora": {"rank": 2, "targets": ["experts"]}}, r"\.experts\."),
    "values": (ATTENTION | {"model.freeze": ["*[qko]_proj*"]}, "v_proj"),
    "frozen": (
        {"model.freeze": ["*embed*", "*layers.[01].*", "*.experts.3.*"]},
        r"layers.2.(?!.*experts.3)|l\.norm|head",
    ),
}
"""Settings, and a pattern for the names of the tensors that they train."""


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
    set_bucket_bytes(monkeypatch, 100_000)
    policy = start_policy(configure(folder, {"optimizer.lr": 0.02}), workers)
    assert len(policy.weights()) > 4
    return policy


@pytest.fixture(
    params=["embedded", pytest.param("slots", marks=pytest.mark.slow), pytest.param("sglang", marks=pytest.mark.long)]
)
def empty_engine(request, folder, policy, tmp_path):
    if request.param == "embedded":
        yield embedded_engine(folder)
    elif request.param == "slots":
        yield embedded_engine(folder, decoding="slots")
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


def assert_routes_are(routes, routing):
    assert routes.dtype == np.uint8
    np.testing.assert_array_equal(np.sort(routes), np.sort(routing))


def test_routes_are_those_of_every_token_that_was_fed(engine, folder):
    requests, reference = interleaved_requests(), load_reference(folder)
    for request, done in zip(requests, engine.generate(requests, Sampling(12, 1.0, STOPS, routes=True)), strict=True):
        assert_routes_are(done.routes, routes_of(response_distributions(reference, request.prompt_ids, done.ids)[2]))


def test_a_paused_response_goes_on_under_new_weights_and_keeps_its_past(engine, policy, folder, tmp_path):
    pool, before = (
        RolloutBuffer(engine, Sampling(120, 0.8, frozenset(range(0, 1000, 60)), routes=True), 0, 1),
        engine.usage(),
    )
    pool.admit(enumerate(request.prompt_ids for request in interleaved_requests()))
    pool.resume()
    while pool.in_flight > 15:
        pool.poll()
    pool.pause()
    idle = engine.usage()
    policy.train(compute_advantages(tiny.random_samples(), configure(folder).algorithm))
    policy.export(tmp_path / "hf")
    engine.load_weights(policy.weights())
    assert engine.usage() == idle
    assert idle.response_seconds - before.response_seconds > 5 * (idle.busy_seconds - before.busy_seconds) > 0
    pool.version = 1
    while any(group.unfinished for group in pool.groups.values()):
        pool.poll()
    pool.pause()
    assert sum(set(group.versions[0]) == {0, 1} for group in pool.groups.values()) > 2
    for version, reference in enumerate(map(load_reference, (folder, tmp_path / "hf"))):
        for group in pool.groups.values():
            [done], [versions] = group.responses, group.versions
            assert len(done.ids) == 120 if done.truncated else done.ids[-1] % 60 == 0
            logprobs, _, routing = response_distributions(reference, group.prompt_ids, done.ids, 0.8)
            own = versions == version
            np.testing.assert_allclose(done.logprobs[own], logprobs.detach()[own], atol=1e-4)
            fed = np.concatenate([own[:1].repeat(len(group.prompt_ids) - 1), own])
            assert_routes_are(done.routes[fed], routes_of(routing)[fed])


@pytest.mark.parametrize(("top_p", "top_k"), [(0.1, None), (1.0, 3), (0.1, 2), (0.06, 50)])
def test_top_p_and_top_k_limit_the_tokens_but_not_their_log_probs(engine, folder, top_p, top_k):
    requests = [Request(np.array([5, 17], np.int32), seed) for seed in range(80)]
    completions = engine.generate(requests, Sampling(1, 0.8, top_p=top_p, top_k=top_k))
    probabilities, tokens = (
        (load_reference(folder)(torch.tensor([5, 17]))[0][-1] / 0.8).softmax(-1).sort(descending=True)
    )
    nucleus = int((probabilities.cumsum(0) < top_p).sum()) + 1
    allowed, drawn = set(tokens[: min(nucleus, top_k or nucleus)].tolist()), {done.ids[0] for done in completions}
    assert drawn <= allowed
    assert len(drawn) > max(1, 0.7 * len(allowed))
    assert largest_error(folder, requests[:5], completions[:5], 0.8) < 1e-4
    assert all(done.sampling_mask is None for done in completions)


def test_sampling_masks_outlast_a_pause_and_end_at_a_stop_string(engine, folder):
    stop = StopStrings(["."], [b"a" if token % 30 else b"." for token in range(tiny.VOCABULARY)])
    sampling = Sampling(60, 0.8, top_p=0.2, top_k=5, stop_strings=stop, for_training=True)
    pool = RolloutBuffer(engine, sampling, 0, 1)
    pool.admit(enumerate(request.prompt_ids for request in interleaved_requests()))
    while not pool.poll():
        pass
    pool.pause()
    assert any(group.unfinished and group.responses[0].size for group in pool.groups.values())
    while any(group.unfinished for group in pool.groups.values()):
        pool.poll()
    pool.pause()
    assert any(group.responses[0].ending == "stop" for group in pool.groups.values())
    reference = load_reference(folder)
    for group in pool.groups.values():
        [done] = group.responses
        assert all(sets_of(done))
        assert_drawn_from(sets_of(done), reference, group.prompt_ids, done.ids, done.logprobs, sampling)


@pytest.mark.parametrize(("key", "value"), [("top_p", 0.3), pytest.param("top_k", 5, marks=pytest.mark.slow)])
def test_a_run_on_sglang_trains_the_policy_that_was_sampled(sglang_server, folder, settings, key, value):
    on_server = {"rollout.engine": "sglang", "rollout.urls": sglang_server, f"rollout.{key}": value}
    assert_trains_the_truncated_policy(folder, settings | on_server)


def test_new_weights_take_effect_on_prompts_seen_before(engine, policy, folder, tmp_path):
    requests, sampling = interleaved_requests(), Sampling(3, 0.7)
    engine.generate(requests, sampling)
    policy.train(compute_advantages(tiny.random_samples(), configure(folder).algorithm))
    engine.load_weights(policy.weights())
    completions = engine.generate(requests, sampling)
    policy.export(tmp_path / "hf")
    assert largest_error(tmp_path / "hf", requests, completions, 0.7) < 1e-4
    assert largest_error(folder, requests, completions, 0.7) > 0.1


@contextmanager
def tampering(workers, victim, tamper):
    """Replaces one tensor by what `tamper` makes of it, in the stream to rank 0 and in the rounds for SGLang."""
    actor = workers.worker.actor
    honest_bucket = actor._stream.bucket
    honest_round = actor._exchange.run_round

    def tampered(bucket):
        return [new for old in bucket for new in (tamper(*old) if old[0] == victim else [old])]

    def run_round(number, allocate):
        return FlatBucket.of(tampered(honest_round(number, allocate).tensors()))

    with (
        mock.patch.object(actor._stream, "bucket", lambda number: tampered(honest_bucket(number))),
        mock.patch.object(actor._exchange, "run_round", run_round),
    ):
        yield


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
    requests = interleaved_requests()[:2]
    with tampering(workers, EXPERT, tamper), pytest.raises(EngineError, match=message):
        engine.load_weights(policy.weights())
    with pytest.raises(EngineError, match="no complete set"):
        engine.generate(requests, Sampling(1, 1.0))
    engine.load_weights(policy.weights())
    assert largest_error(folder, requests, engine.generate(requests, Sampling(2, 1.0)), 1.0) < 1e-4


def bytes_of(folder, pattern=""):
    return sum(tensor.nbytes for name, tensor in stored_tensors(folder).items() if re.search(pattern, name))


@pytest.fixture
def start(folder, workers, monkeypatch):
    """Starts a policy whose changing tensors fill several buckets."""
    set_bucket_bytes(monkeypatch, 100_000)
    return lambda settings: start_policy(configure(folder, {"optimizer.lr": 0.02} | settings), workers)


@pytest.fixture
def sync(folder, tmp_path):
    """Makes an update and a sync, checks the engine against transformers, and returns the bytes that were sent."""

    def update_and_sync(engine, policy, updates=1):
        for _ in range(updates):
            policy.train(compute_advantages(tiny.random_samples(groups=1), configure(folder).algorithm))
        sent = engine.load_weights(policy.weights())
        exported = Path(tempfile.mkdtemp(dir=tmp_path))
        policy.export(exported)
        requests = interleaved_requests()[:3]
        completions = engine.generate(requests, Sampling(3, 1.0))
        assert largest_error(exported, requests, completions, 1.0) < 1e-4
        assert not updates or largest_error(folder, requests, completions, 1.0) > 0.01
        return sent

    return update_and_sync


@pytest.mark.parametrize("name", PARTLY_TRAINED)
def test_after_a_whole_sync_only_the_trained_tensors_travel(empty_engine, start, sync, folder, name):
    settings, trained = PARTLY_TRAINED[name]
    policy = start(settings)
    assert empty_engine.load_weights(policy.weights()) >= bytes_of(folder)
    assert sync(empty_engine, policy) == bytes_of(folder, trained)


@pytest.mark.parametrize("name", ["values", "frozen"])
def test_a_packed_matrix_keeps_the_parts_that_a_sync_leaves_out(start, sync, folder, monkeypatch, name):
    pack_every_matrix(monkeypatch)
    settings, trained = PARTLY_TRAINED[name]
    engine = embedded_engine(folder)
    policy = start(settings)
    assert [sync(engine, policy), sync(engine, policy)] == [bytes_of(folder), bytes_of(folder, trained)]


def test_a_checkpoint_replaces_the_frozen_tensors_too(empty_engine, start, sync, workers, folder, tmp_path):
    """As when a run resumes with more frozen, and then rolls back."""
    start({}).train(compute_advantages(tiny.random_samples(groups=1), configure(folder).algorithm))
    save(workers, tmp_path / "checkpoint")
    settings, trained = PARTLY_TRAINED["frozen"]
    policy = start(settings)
    empty_engine.load_weights(policy.weights())
    policy.actors.load(tmp_path / "checkpoint", None, None)
    assert [sync(empty_engine, policy, 0), sync(empty_engine, policy)] == [bytes_of(folder), bytes_of(folder, trained)]


def test_a_new_policy_replaces_the_frozen_tensors_too(start, sync, folder):
    engine = embedded_engine(folder)
    sync(engine, start({"model.freeze": ["*embed*"]}))
    assert sync(engine, start(ATTENTION), 0) == bytes_of(folder)


def test_a_sync_that_broke_off_is_followed_by_a_whole_one(empty_engine, start, sync, workers, folder):
    policy = start(ATTENTION)
    empty_engine.load_weights(policy.weights())
    with (
        tampering(workers, "model.layers.0.self_attn.k_proj.weight", lambda *_: []),
        pytest.raises(EngineError, match=r"did not receive model\.layers\.0\.self_attn"),
    ):
        empty_engine.load_weights(policy.weights())
    assert sync(empty_engine, policy) >= bytes_of(folder)


@pytest.mark.parametrize("transport", ["ipc", "disk"])
def test_each_transport_takes_only_the_trained_tensors(sglang_server, start, sync, folder, tmp_path, transport):
    policy = start(ATTENTION)
    with closing(attach(sglang_server, folder, tmp_path / "sync", transport=transport)) as engine:
        engine._client.servers[0] = Server(sglang_server, colocated_ranks=(0,))
        engine.load_weights(policy.weights())
        assert sync(engine, policy) == bytes_of(folder, "[qkvo]_proj")


@pytest.mark.parametrize("event", ["restart", "other weights", "sleep"])
def test_a_server_that_may_have_lost_the_base_gets_all_of_it(sglang_server, start, sync, folder, tmp_path, event):
    policy = start(ATTENTION)
    with closing(attach(sglang_server, folder, tmp_path / "sync", offload=event == "sleep")) as engine:
        engine.load_weights(policy.weights())
        randomize_weights(engine._client)  # On a CPU, a sleep leaves them as they are.
        if event == "restart":
            engine.restart(lambda: None)
        elif event == "sleep":
            engine.sleep()
        else:
            engine._client.on_all("/update_weight_version", {"new_version": "another"})
        assert sync(engine, policy) >= bytes_of(folder)


def test_a_server_that_spoils_what_a_sync_leaves_out_gets_whole_syncs(
    sglang_server, start, sync, folder, tmp_path, monkeypatch
):
    honest = Client.send

    async def send(client, server, path, body=None, long_timeout=False):
        if path == "/begin_weight_update":
            await honest(client, server, "/weights_checker", {"action": "reset_tensors"})
        return await honest(client, server, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)
    warn = mock.Mock()
    monkeypatch.setattr("rollout.sglang.engine._log.warning", warn)
    policy = start(ATTENTION)
    with closing(attach(sglang_server, folder, tmp_path / "sync")) as engine:
        sync(engine, policy, 0)
        assert sync(engine, policy) == bytes_of(folder)
    [(message, difference)] = [call.args for call in warn.call_args_list]
    assert "will send all tensors" in message
    assert "has a wrong lm_head.weight" in difference
