"""The SGLang engine in this process, on real servers. Stand-ins only inject faults."""

import base64
import json
import re
import shutil
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from safetensors.torch import save_file

from megatron_rl.launch.group import InProcess
from megatron_rl.launch.worker import Worker
from megatron_rl.training import train
from moe.errors import EngineError, InputError
from moe.folder import open_model
from rollout.addresses import LOOPBACK, free_port, url_of
from rollout.sglang.client import Client, Server
from rollout.sglang.replies import Reader
from rollout.types import Request, Sampling
from tests.engines import CONTEXT, attach
from tests.harness import configure, read_rows, start_policy
from tests.references import stored_tensors

EXPERT = "model.layers.2.mlp.experts.7.down_proj.weight"
STALE = re.escape("has a wrong model.layers.2.mlp.experts.w2_weight") + "$"


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3_moe_all_routed")


@pytest.fixture
def attached(sglang_server, folder, tmp_path):
    """Makes engines that hold the trainer's weights."""
    config, engines = configure(folder), []

    def make():
        engines.append(attach(sglang_server, folder, tmp_path))
        engines[-1].load_weights(policy.weights())
        return engines[-1]

    with closing(InProcess(Worker(config))) as workers:
        policy = start_policy(config, workers)
        make.weights = policy.weights()
        yield make
        for engine in engines:
            engine.close()


@pytest.fixture
def one_expert_is_ignored(monkeypatch):
    """Renames a tensor on its way out. SGLang skips names that it does not know, and reports success."""
    honest = Client.send

    def send(client, server, path, body=None):
        if body and "names" in body:
            body = body | {"names": ["unknown" if name == EXPERT else name for name in body["names"]]}
        return honest(client, server, path, body)

    monkeypatch.setattr(Client, "send", send)


def request_of(ids):
    return [Request(np.array(ids, np.int32), 0)]


def test_requests_that_would_kill_the_server_or_be_cut_short_are_not_sent(attached):
    engine = attached()
    for ids, new_tokens in [([1003], 1), ([-1], 1), ([], 1), ([5] * (CONTEXT - 6), 1), ([5] * 150, CONTEXT - 151)]:
        with pytest.raises(EngineError, match=r"outside the vocabulary|that SGLang takes"):
            engine.generate(request_of(ids), Sampling(new_tokens, 1.0))
    [longest] = engine.generate(request_of([5] * (CONTEXT - 7)), Sampling(5, 1.0))
    assert len(longest.ids) == 5


def test_an_ignored_tensor_is_caught_on_a_server_with_other_weights(attached, one_expert_is_ignored):
    with pytest.raises(EngineError, match=STALE):
        attached()


def test_an_ignored_tensor_is_caught_in_bf16(folder, settings, tmp_path, one_expert_is_ignored):
    model = shutil.copytree(folder, tmp_path / "bf16")
    save_file({name: each.bfloat16() for name, each in stored_tensors(folder).items()}, model / "model.safetensors")
    before = psutil.Process().children()
    sglang = {"rollout.engine": "sglang", "rollout.placement": "disaggregated", "model.dtype": "bfloat16"}
    with pytest.raises(EngineError, match=STALE):
        train(configure(model, settings | sglang))
    assert psutil.Process().children() == before


def test_a_server_that_lost_our_weights_is_noticed_and_verified_again(attached, request):
    first, _ = attached(), attached()
    with pytest.raises(EngineError, match="no longer has this run's weights"):
        first.generate(request_of([5]), Sampling(1, 1.0))
    request.getfixturevalue("one_expert_is_ignored")
    with pytest.raises(EngineError, match=STALE):
        first.load_weights(attached.weights)


def test_an_update_that_a_killed_run_left_open_is_closed(attached, sglang_server):
    with closing(Client([Server(sglang_server)], 60)) as client:
        client.on_all("/begin_weight_update", {})
    assert len(attached().generate(request_of([5]), Sampling(2, 1.0))[0].ids) == 2


@pytest.mark.parametrize("route", ["auto", "disk"])
def test_a_run_attaches_to_a_url(sglang_server, folder, settings, tmp_path, route):
    sglang = {"rollout": {"engine": "sglang", "urls": sglang_server, "sync": route}, "optimizer.lr": 0.01}
    train(configure(folder, settings | sglang | {"trainer.steps": 3}))
    assert [row["mismatch/max"] < 1e-4 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [True] * 3
    assert not (tmp_path / "run/weight-sync").exists()


@pytest.mark.parametrize("mode", ["sync", "partial", "async"])
def test_a_run_replays_the_servers_routes_in_each_mode(sglang_server, folder, settings, tmp_path, mode):
    rollout = {"engine": "sglang", "urls": sglang_server, "mode": mode, "prompts": 4, "max_new_tokens": 100}
    rollout |= {"group_size": 2, "stop_token_ids": list(range(0, 1000, 20)), "save": True}
    changes = {"rollout": rollout, "router.replay": "rollout", "optimizer.lr": 0.01, "trainer.steps": 5}
    train(configure(folder, settings | changes))
    first, *later = read_rows(tmp_path / "run/metrics.jsonl")
    assert (first["router/agreement"], first["mismatch/max"]) == pytest.approx((1, 0), abs=1e-4)
    assert any(row["rollout/staleness"] for row in later) == (mode != "sync")
    for row in later:
        assert (row["mismatch/max"] > 1e-3) == (row["rollout/staleness"] > 0)
        assert (row["router/agreement"] < 0.999) == (row["rollout/staleness"] > 0)


@pytest.mark.parametrize("fault", ["zeros", "short", "absent"])
def test_routes_that_a_kernel_did_not_record_are_not_used(folder, fault):
    model, request = open_model(folder).architecture, request_of([5, 6])[0]
    routes = np.tile(np.array([3, 1, 2], "<i4"), (2, 3, 1))

    def read(routes):
        info = {"finish_reason": {"type": "length"}, "output_token_logprobs": [[-1, 9, None]], "weight_version": "v"}
        info["routed_experts"] = None if routes is None else base64.b64encode(routes.tobytes()).decode()
        return Reader(Sampling(1, 1.0, routes=True), model, "v").read({"meta_info": info}, request, "", False).routes

    assert read(routes).tolist() == routes.tolist()
    assert read({"zeros": routes * 0, "short": routes[1:], "absent": None}[fault]) is None


def test_a_server_of_another_model_is_refused(sglang_server, tiny_model, tmp_path):
    with pytest.raises(InputError, match="is not shaped like"):
        attach(sglang_server, tiny_model("llama"), tmp_path)


def test_a_url_with_no_server_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match=r"rollout\.urls: SGLang at .* did not answer"):
        attach(url_of(LOOPBACK, free_port(LOOPBACK)), folder, tmp_path)


def test_an_unknown_server_argument_is_named(folder, settings):
    sglang = {"rollout.engine": "sglang", "rollout.server_args.mem_fraction_statik": 0.5}
    with pytest.raises(InputError, match=r"no argument mem_fraction_statik\. The nearest is mem_fraction_static"):
        train(configure(folder, settings | sglang))


@contextmanager
def stand_in(answer):
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": answer, "log_message": lambda *_: None})
    with ThreadingHTTPServer((LOOPBACK, 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with closing(Client([Server(url_of(LOOPBACK, server.server_port))], 1)) as client:
                yield client
        finally:
            server.shutdown()


def test_a_server_that_never_answers_meets_the_deadline():
    with (
        stand_in(lambda handler: handler.rfile.read()) as client,
        pytest.raises(EngineError, match="timeout_seconds=1"),
    ):
        client.on_all("/ready")


@pytest.mark.parametrize("reply", [{"error": {"message": "no"}}, {"error": "no"}, {"success": False, "message": "no"}])
def test_each_form_of_refusal_gives_its_reason(reply):
    def refuse(handler):
        handler.send_response(400)
        handler.end_headers()
        handler.wfile.write(json.dumps(reply).encode())

    with stand_in(refuse) as client, pytest.raises(EngineError, match=r"refused /ready with status 400: no$"):
        client.on_all("/ready")
