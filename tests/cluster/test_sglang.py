"""The SGLang engine in this process, on real servers. Stand-ins only inject faults."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import numpy as np
import psutil
import pytest
from safetensors.torch import save_file

from megatron_rl.batching.examples import Example
from megatron_rl.config.teacher import TeacherConfig
from megatron_rl.policy.served_teacher import ServedTeacher
from megatron_rl.trainer.job import train
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.errors import EngineError, InputError
from moe.opening import open_model
from rollout.addresses import LOOPBACK, free_port, url_of
from rollout.sglang.client import Client, Server
from rollout.sglang.process import ServerProcess
from rollout.sglang.replies import ReplyParser, ServerLimits
from rollout.stop_strings import StopStrings
from rollout.types import Request, Sampling
from tests.support import tiny
from tests.support.agent_runs import agent_settings, assert_trains_on_what_was_sampled
from tests.support.engines import CONTEXT, attach
from tests.support.harness import ROOT, configure, read_rows, start_policy, wait_until
from tests.support.method_references import sampled_logprobs
from tests.support.proxy import idle_proxy
from tests.support.references import load_reference, stored_tensors
from tests.support.tool_models import write_calling_model
from tests.support.trees import branching_samples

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
        engines.append(attach(sglang_server, folder, tmp_path, max_restarts=1))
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

    def send(client, server, path, body=None, long_timeout=False):
        if body and "names" in body:
            body = body | {"names": ["unknown" if name == EXPERT else name for name in body["names"]]}
        return honest(client, server, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)


@pytest.fixture
def sent(monkeypatch):
    """The path and the body of each request, and whether it was given the long deadline."""
    honest = Client.send
    requests = []

    def send(client, server, path, body=None, long_timeout=False):
        requests.append((path, body, long_timeout))
        return honest(client, server, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)
    return requests


def watch_starts(monkeypatch, killed):
    """Returns a list that gets each server's URL. The first `killed` servers die as they start."""
    honest = ServerProcess.__init__
    urls = []

    def start(server, plan):
        honest(server, plan)
        urls.append(server.url)
        if len(urls) <= killed:
            server._process.kill()

    monkeypatch.setattr(ServerProcess, "__init__", start)
    return urls


def request_of(ids):
    return [Request(np.array(ids, np.int32), 0)]


def test_requests_that_would_kill_the_server_or_be_cut_short_are_not_sent(attached):
    engine = attached()
    for ids, new_tokens in [([1003], 1), ([-1], 1), ([], 1), ([5] * (CONTEXT - 6), 1), ([5] * 150, CONTEXT - 151)]:
        with pytest.raises(EngineError, match=r"outside the vocabulary|that SGLang takes"):
            engine.generate(request_of(ids), Sampling(new_tokens, 1.0))
    [longest] = engine.generate(request_of([5] * (CONTEXT - 7)), Sampling(5, 1.0))
    assert len(longest.ids) == 5


def test_a_stop_string_ends_a_response_within_a_chunk_of_where_it_is(attached, sent):
    engine = attached()
    [whole] = engine.generate(request_of([5, 6]), Sampling(150, 0.0, routes=True))
    words = [f"<{token}>" for token in whole.ids.tolist()]
    table = [f"<{token}>".encode() for token in range(tiny.VOCABULARY)]
    for length in (4, 33, 70):  # The first chunk ends after 32 tokens.
        stop = "".join(words[:length])[1:-1]
        sent.clear()
        sampling = Sampling(150, 0.0, routes=True, stop_strings=StopStrings([stop], table))
        [done] = engine.generate(request_of([5, 6]), sampling)
        assert (done.ids.tolist(), done.ending) == (whole.ids[:length].tolist(), "stop")
        np.testing.assert_allclose(done.logprobs, whole.logprobs[:length], atol=1e-4)
        np.testing.assert_array_equal(done.routes, whole.routes[: length + 1])
        assert (
            sum(body["sampling_params"]["max_new_tokens"] for path, body, _ in sent if path == "/generate")
            < length + 32
        )


def test_an_ignored_tensor_is_caught_on_a_server_with_other_weights(attached, one_expert_is_ignored):
    with pytest.raises(EngineError, match=STALE):
        attached()


@pytest.mark.long
def test_an_ignored_tensor_is_caught_in_bf16_on_a_server_that_was_started_again_and_warmed_up(
    folder, settings, tmp_path, one_expert_is_ignored, sent, monkeypatch
):
    model = shutil.copytree(folder, tmp_path / "bf16")
    save_file({name: each.bfloat16() for name, each in stored_tensors(folder).items()}, model / "model.safetensors")
    before = psutil.Process().children()
    starts = watch_starts(monkeypatch, killed=1)
    sglang = {"rollout.engine": "sglang", "rollout.placement": "disaggregated", "model.dtype": "bfloat16"}
    evaluation = {"data.eval": settings["data.train"], "evaluation": {"temperature": 0.6, "top_p": 0.95}}
    with pytest.raises(EngineError, match=STALE):
        train(configure(model, settings | sglang | evaluation))
    assert psutil.Process().children() == before
    assert len(starts) == 2
    # The run ended in its first sync, so it sampled nothing else.
    warm_ups = [body["sampling_params"] for path, body, _ in sent if path == "/generate"]
    assert [(each["temperature"], each["top_p"]) for each in warm_ups] == [(1, 1), (0.6, 0.95)]


def test_a_server_that_never_starts_is_given_up(folder, settings, monkeypatch):
    starts = watch_starts(monkeypatch, killed=99)
    with pytest.raises(EngineError, match=r"(?s)engine 0 was ended by SIGKILL.*Gave up after rollout\.max_restarts=2"):
        train(configure(folder, settings | {"rollout.engine": "sglang", "rollout.max_restarts": 2}))
    assert len(starts) == 3


def test_only_a_groups_first_broadcast_has_the_long_deadline(attached, sent):
    attached().load_weights(attached.weights)
    assert [patient for path, _, patient in sent if path == "/update_weights_from_distributed"] == [True, False, False]


def test_a_server_that_lost_our_weights_is_noticed_and_verified_again(attached, request):
    first, _ = attached(), attached()
    with pytest.raises(EngineError, match="no longer has this run's weights"):
        first.generate(request_of([5]), Sampling(1, 1.0))
    first.restart(lambda: None)
    request.getfixturevalue("one_expert_is_ignored")
    with pytest.raises(EngineError, match=STALE):
        first.load_weights(attached.weights)


def test_an_update_that_a_killed_run_left_open_is_closed(attached, sglang_server):
    with closing(Client([Server(sglang_server)], 60, 60)) as client:
        client.on_all("/begin_weight_update", {})
    assert len(attached().generate(request_of([5]), Sampling(2, 1.0))[0].ids) == 2


@pytest.mark.parametrize("transport", ["auto", "disk"])
def test_a_run_attaches_to_a_url(sglang_server, folder, settings, tmp_path, transport):
    sglang = {"rollout": {"engine": "sglang", "urls": sglang_server, "sync": transport}, "optimizer.lr": 0.01}
    train(configure(folder, settings | sglang | {"trainer.steps": 3}))
    assert [row["mismatch/max"] < 1e-4 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [True] * 3
    assert not (tmp_path / "run/weight-sync").exists()


def test_a_server_teaches_with_the_log_probs_that_transformers_gives(sglang_server, folder, trained):
    # Other tests leave their own weights on the server, and a sync by disk leaves the path of a folder that is gone.
    with closing(Client([Server(sglang_server)], 60, 60)) as client:
        client.on_all("/update_weights_from_disk", {"model_path": str(folder)})
    samples = [*tiny.with_observations(tiny.random_samples()), *branching_samples(0)]
    with closing(ServedTeacher(TeacherConfig(url=sglang_server))) as teacher:
        scores = teacher.log_probs([Example(each, each.size) for each in samples])
    model = load_reference(folder)
    for sample, logprobs in zip(samples, scores, strict=True):
        assert logprobs == pytest.approx(sampled_logprobs(model, sample).detach().numpy(), abs=1e-4)
    metrics = trained({"algorithm.name": "distill", "teacher.url": sglang_server}, "llama")
    assert all(row["teacher/kl"] > 0.1 and row["train/grad_norm"] > 0 for row in metrics)


@pytest.mark.parametrize("mode", ["sync", "partial", "async"])
def test_a_run_replays_the_servers_routes_in_each_mode(sglang_server, folder, settings, tmp_path, mode):
    rollout = {"engine": "sglang", "urls": sglang_server, "mode": mode, "prompts": 4, "max_new_tokens": 100}
    rollout |= {"group_size": 2, "stop_token_ids": list(range(0, 1000, 20)), "save": True}
    changes = {"rollout": rollout, "router.replay": "rollout", "optimizer.lr": 0.01, "trainer.steps": 5}
    train(configure(folder, settings | changes))
    if mode != "sync":  # Stale routes are not the trainer's own, so here replaying them must show.
        replay = {"rollout": rollout | {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts")}}
        for name in ("rollout", "none"):
            again = {"router.replay": name, "trainer.output_dir": tmp_path / name}
            train(configure(folder, settings | changes | replay | again))
            ours, theirs = (stored_tensors(tmp_path / run / "hf")[EXPERT] for run in ("run", name))
            assert ours.equal(theirs) == (name == "rollout")
    first, *later = read_rows(tmp_path / "run/metrics.jsonl")
    assert (first["router/agreement"], first["mismatch/max"]) == pytest.approx((1, 0), abs=1e-4)
    assert any(row["rollout/staleness"] for row in later) == (mode != "sync")
    for row in later:
        assert (row["mismatch/max"] > 1e-3) == (row["rollout/staleness"] > 0)
        assert (row["router/agreement"] < 0.999) == (row["rollout/staleness"] > 0)


def read_reply(folder, routes, reason="length", tokens=1, prompt_tokens=100):
    info = {"finish_reason": {"type": reason}, "output_token_logprobs": [[-1, 9, None]] * tokens, "weight_version": "v"}
    info["routed_experts"] = None if routes is None else base64.b64encode(routes.astype("<i4").tobytes()).decode()
    terms = ServerLimits(
        model=open_model(folder).architecture, prompt_tokens=prompt_tokens, total_tokens=200, routes=True
    )
    reader = ReplyParser(Sampling(9, 1.0, routes=True), terms, "v")
    [request] = request_of([5] * 30)
    return reader.read(reader.parse({"meta_info": info}, request), request, "", pausing=True)


@pytest.mark.parametrize("top_k", [1, 3])
def test_routes_that_a_kernel_did_not_record_are_not_used(tiny_model, top_k):
    folder, routes = (
        tiny_model("qwen3_moe_all_routed", num_experts_per_tok=top_k),
        np.tile([3, 1, 2][:top_k], (30, 3, 1)),
    )
    assert read_reply(folder, routes).routes.tolist() == routes.tolist()
    assert [read_reply(folder, faulty).routes for faulty in (routes * 0, routes[1:], None)] == [None] * 3


def test_a_pause_keeps_only_tokens_that_can_go_on(folder):
    routes = np.tile([3, 1, 2], (31, 3, 1))
    kept = read_reply(folder, routes, "abort", 2)
    assert (kept.ids.tolist(), kept.ending, len(kept.routes)) == ([9, 9], None, 31)
    queued, retracted = read_reply(folder, None, "abort", 0), read_reply(folder, None, "abort", 2)
    too_long_to_send_again = read_reply(folder, routes, "abort", 2, prompt_tokens=31)
    assert [len(each.ids) for each in (queued, retracted, too_long_to_send_again)] == [0, 0, 0]


@contextmanager
def relay(url, answered_generations):
    """Passes requests on to a real server, until it falls silent. It still accepts connections then."""
    opener, generations, over = build_opener(ProxyHandler({})), [], threading.Event()

    def forward(handler):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0))) or None
        generations.extend([None] * (handler.path == "/generate"))
        if len(generations) > answered_generations:
            over.wait()
            return
        reply = opener.open(HttpRequest(url + handler.path, body, {"Content-Type": "application/json"})).read()
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(reply)

    with serving(forward) as relay_url:
        try:
            yield relay_url
        finally:
            over.set()


@pytest.mark.long
def test_a_server_that_accepts_and_never_answers_is_done_without(sglang_server, folder, settings, tmp_path, capsys):
    with relay(sglang_server, answered_generations=5) as silent:
        rollout = {"engine": "sglang", "urls": [silent, sglang_server], "sync": "disk", "hang_seconds": 6}
        train(configure(folder, settings | {"rollout": rollout, "optimizer.lr": 0.01, "trainer.steps": 3}))
    output = capsys.readouterr().out
    assert f"SGLang at {silent} did not answer /server_info within rollout.hang_seconds=6" in output
    assert f"Going on without SGLang at {silent}" in output
    metrics = read_rows(tmp_path / "run/metrics.jsonl")
    assert [(row["prompts/drawn"], row["rollout/samples"]) for row in metrics] == [(2, 8), (4, 8), (6, 8)]
    assert max(row["mismatch/max"] for row in metrics) < 1e-4


@pytest.mark.long
def test_a_run_whose_only_server_stays_silent_saves_and_gives_up(sglang_server, folder, settings, tmp_path):
    with relay(sglang_server, answered_generations=8) as silent:
        rollout = {"engine": "sglang", "urls": silent, "sync": "disk", "hang_seconds": 6, "max_restarts": 1}
        with pytest.raises(EngineError, match=r"Gave up after rollout\.max_restarts=1"):
            train(configure(folder, settings | {"rollout": rollout, "rollout.stop_token_ids": []}))
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()


def test_a_failure_that_nobody_polled_for_is_raised_by_the_next_call(attached):
    engine = attached()
    generation = engine.start(Sampling(2, 1.0))
    attached()  # Replaces the server's weights.
    generation.add(request_of([5]))
    wait_until(lambda: generation._failure)
    assert generation.pause() == []
    with pytest.raises(EngineError, match="no longer has this run's weights"):
        engine.load_weights(attached.weights)


def test_a_server_of_another_model_is_refused(sglang_server, tiny_model, tmp_path):
    with pytest.raises(InputError, match="is not shaped like"):
        attach(sglang_server, tiny_model("llama"), tmp_path)


def test_a_url_with_no_server_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match=r"rollout\.urls: SGLang at .* did not answer"):
        attach(url_of(LOOPBACK, free_port(LOOPBACK)), folder, tmp_path)


@pytest.mark.long
def test_an_unknown_server_argument_is_named_and_not_tried_again(folder, settings, monkeypatch):
    starts = watch_starts(monkeypatch, killed=0)
    sglang = {"rollout.engine": "sglang", "rollout.server_args.mem_fraction_statik": 0.5}
    with pytest.raises(InputError, match=r"no argument mem_fraction_statik\. The nearest is mem_fraction_static"):
        train(configure(folder, settings | sglang))
    assert len(starts) == 1


@pytest.mark.long
def test_a_server_of_the_users_own_gives_routes_and_sends_nothing_to_a_proxy(folder, tmp_path):
    port = free_port(LOOPBACK)
    words = ["--model-path", str(folder), "--port", str(port), "--nccl-port", str(free_port(LOOPBACK))]
    on_loopback = {"SGLANG_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    on_loopback["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tmp_path}/ranks"
    log = tmp_path / "log"
    with idle_proxy(["http_proxy"]) as (environment, received), log.open("w") as output:
        command = [sys.executable, "-m", "rollout.sglang.launcher", *words, "--skip-tokenizer-init"]
        options = {"stdout": output, "stderr": output, "cwd": ROOT, "start_new_session": True}
        server = subprocess.Popen(command, env=environment | on_loopback, **options)
        try:
            wait_until(lambda: received or server.poll() is not None or "fired up" in log.read_text())
            assert (received, server.poll()) == ([], None), log.read_text()
            with closing(Client([Server(url_of(LOOPBACK, port))], 60, 60)) as client:
                assert client.on_all("/server_info")[0]["enable_return_routed_experts"]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@contextmanager
def serving(answer):
    methods = {"do_GET": answer, "do_POST": answer, "log_message": lambda *_: None}
    with ThreadingHTTPServer((LOOPBACK, 0), type("Handler", (BaseHTTPRequestHandler,), methods)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield url_of(LOOPBACK, server.server_port)
        finally:
            server.shutdown()


@contextmanager
def stand_in(answer, hang_seconds=60):
    with serving(answer) as url, closing(Client([Server(url)], 120, hang_seconds)) as client:
        yield client


def test_a_server_that_never_answers_meets_the_deadline():
    with (
        stand_in(lambda handler: handler.rfile.read(), hang_seconds=1) as client,
        pytest.raises(EngineError, match="hang_seconds=1"),
    ):
        client.on_all("/ready")


def test_a_patient_request_meets_the_long_deadline():
    with (
        serving(lambda handler: handler.rfile.read()) as url,
        closing(Client([Server(url)], 0.2, 0.1)) as client,
        pytest.raises(EngineError, match=r"timeout_seconds=0\.2"),
    ):
        client.start_on_each("/ready", [None], long_timeout=True).result()


@pytest.mark.parametrize("reply", [{"error": {"message": "no"}}, {"error": "no"}, {"success": False, "message": "no"}])
def test_each_form_of_refusal_gives_its_reason(reply):
    def refuse(handler):
        handler.send_response(400)
        handler.end_headers()
        handler.wfile.write(json.dumps(reply).encode())

    with stand_in(refuse) as client, pytest.raises(EngineError, match=r"refused /ready with status 400: no$"):
        client.on_all("/ready")


def test_attached_servers_evaluate_a_model_as_the_embedded_engine_does(sglang_server, trained, settings, tmp_path):
    alone = {"data.eval": settings["data.train"], "trainer.val_only": True}
    for engine in ({}, {"rollout.engine": "sglang", "rollout.urls": sglang_server}):
        trained(alone | engine, "qwen3_moe_all_routed")
    embedded, served = ((tmp_path / f"run/eval/alone_{number}/responses.jsonl").read_text() for number in (1, 2))
    assert served == embedded


@pytest.mark.parametrize("mode", ["sync", "partial"])
def test_episodes_keep_their_log_probs_and_routes(sglang_server, trained, mode):
    served = {"rollout.engine": "sglang", "rollout.urls": sglang_server, "rollout.mode": mode}
    metrics = trained(tiny.EPISODES | served | {"optimizer.lr": 0.01 * (mode == "sync")}, "qwen3_moe_all_routed")
    for row in metrics:
        assert (row["mismatch/max"] < 1e-4, row["rollout/turns"] > 2) == (True, True), row
        assert row["router/agreement_min"] == 1, row


def test_agents_train_on_exactly_what_was_sampled(sglang_server, folder, tmp_path):
    served = {"rollout.engine": "sglang", "rollout.urls": sglang_server, "rollout.max_new_tokens": 85}
    assert_trains_on_what_was_sampled(write_calling_model(folder, tmp_path / "model"), tmp_path, served)


@pytest.mark.parametrize("mode", ["partial", pytest.param("async", marks=pytest.mark.slow)])
def test_agents_outlast_weight_syncs(sglang_server, folder, tmp_path, mode):
    served = {"rollout.engine": "sglang", "rollout.urls": sglang_server, "rollout.max_new_tokens": 85}
    changes = served | {"rollout.mode": mode, "rollout.prompts": 2, "optimizer.lr": 0, "trainer.steps": 4}
    train(configure(write_calling_model(folder, tmp_path / "model"), agent_settings(tmp_path) | changes))
    metrics = read_rows(tmp_path / "run/metrics.jsonl")
    assert {(row["mismatch/kl"] < 1e-7, row["router/agreement_min"], row["reward/failed"]) for row in metrics} == {
        (True, 1, 0)
    }
    assert max(row["rollout/staleness_max"] for row in metrics) > 0
