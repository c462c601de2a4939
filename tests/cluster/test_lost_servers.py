"""One of several real SGLang servers is lost, at each moment at which that can happen."""

import asyncio
import os
import signal
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.errors import EngineError
from rollout.buffer import RolloutBuffer
from rollout.sglang.client import Client, Server, ServerLostError
from rollout.sglang.engine import SGLangEngine
from rollout.types import Request, Sampling
from tests.cluster.test_sglang_families import assert_sampled_from, forks, server  # noqa: F401
from tests.support.engines import engine_settings
from tests.support.harness import configure, start_policy, wait_until

pytestmark = pytest.mark.long

SAMPLING = Sampling(24, 1.0, routes=True)


def process_group_at(url):
    port = urlsplit(url).port
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(each.status == "LISTEN" and each.laddr.port == port for each in child.net_connections()):
                return os.getpgid(child.pid)
    raise AssertionError(f"none of this test's processes listens at {url}")


class ForkedProcesses:
    """A run's server processes. They have random weights, so only a sync can make them sample from the model."""

    def __init__(self, start_server):
        self._start_server = start_server
        self.cleanup = ExitStack()
        self.urls = {}
        self.starts = []
        self.holds_starts = False
        """While it is set, a server that is started stays frozen."""
        self.kills_starts = False
        self._killed = set()

    def start(self, numbers):
        for number in numbers:
            self.urls[number] = self.cleanup.enter_context(self._start_server())
            self.starts.append(number)
            if self.holds_starts or self.kills_starts:
                self.signal(number, signal.SIGKILL if self.kills_starts else signal.SIGSTOP)
        return {number: Server(self.urls[number], colocated_ranks=(0,)) for number in numbers}

    def signal(self, number, fault):
        os.killpg(process_group_at(self.urls[number]), fault)
        if fault == signal.SIGKILL:
            self._killed.add(number)

    def failures(self):
        return {number: ServerLostError(f"server {number} was killed", self.urls[number]) for number in self._killed}

    def stop(self, number):
        if number not in self._killed:
            self.signal(number, signal.SIGKILL)
        self._killed.remove(number)


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3_moe_all_routed")


@pytest.fixture
def started(folder, server, tmp_path):  # noqa: F811
    """Gives an engine of servers that have the model's weights, their processes, and the run's weight sync."""
    with ExitStack() as cleanup:

        def start(attached=False, count=2, **changes):
            config = configure(folder)
            policy = start_policy(config, cleanup.enter_context(closing(InProcess(Worker(config)))))
            processes = ForkedProcesses(lambda: server(folder, reads_files=False))
            cleanup.enter_context(processes.cleanup)
            settings = engine_settings(folder, tmp_path / "sync", **{"max_restarts": 1, "max_batch": 2} | changes)
            servers = list(processes.start(range(count)).values())
            engine = cleanup.enter_context(closing(SGLangEngine(servers, settings, None if attached else processes)))
            sync = WeightSync(policy, engine, settings.offload, max_restarts=1)
            sync.sleep_engine()
            sync.push()
            return engine, processes, sync

        yield start


@pytest.fixture
def sent(monkeypatch):
    """The server and path of each request. `sent.before[path]` is called once, just before the next such request."""
    honest = Client.send

    class Sent(list):
        before = {}  # noqa: RUF012

    requests = Sent()

    async def send(client, target, path, body=None, long_timeout=False):
        requests.before.pop(path, lambda: None)()
        requests.append((target.url, path))
        return await honest(client, target, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)
    return requests


def requests():
    return [Request(np.arange(first, first + 5, dtype=np.int32), 0) for first in range(5, 13)]


def generate_and_check(engine, folder, sent):
    """Returns the servers that generated."""
    sent.clear()
    replies = list(engine.completed(requests(), SAMPLING, lambda: None))
    assert [len(done.ids) for _, done in replies] == [24] * 8
    assert_sampled_from(folder, replies)
    return {url for url, path in sent if path == "/generate"}


@pytest.mark.parametrize("fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_the_other_server_finishes_the_work_before_the_replacement_is_up(fault, started, folder, sent):
    engine, processes, sync = started(hang_seconds=8)
    first, second = processes.urls.values()
    processes.holds_starts = True
    sent.before["/generate"] = lambda: processes.signal(0, fault)
    assert generate_and_check(engine, folder, sent) == {first, second}
    assert (second, "/abort_request") not in sent[: max(n for n, each in enumerate(sent) if each[1] == "/generate")]
    sync.push()
    assert generate_and_check(engine, folder, sent) == {second}
    processes.signal(0, signal.SIGCONT)
    wait_until(lambda: engine._pool.ready)
    sync.push()
    assert generate_and_check(engine, folder, sent) == {processes.urls[0], second}
    assert (processes.starts, engine.usage().lost_servers) == ([0, 1, 0], 1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("transport", "path", "fault"),
    [
        ("group", "/update_weights_from_distributed", signal.SIGKILL),
        slow("group", "/update_weights_from_distributed", signal.SIGSTOP),
        slow("group", "/end_weight_update", signal.SIGKILL),
        slow("group", "/flush_cache?timeout=60", signal.SIGKILL),
        slow("delta", "/update_weights_from_distributed", signal.SIGKILL),
        slow("ipc", "/update_weights_from_tensor", signal.SIGKILL),
        slow("ipc", "/update_weights_from_tensor", signal.SIGSTOP),
        slow("disk", "/update_weights_from_disk", signal.SIGKILL),
    ],
)
@pytest.mark.parametrize("victim", [1, slow(0)])
def test_a_sync_that_loses_a_server_still_reaches_the_other(victim, transport, path, fault, started, folder, sent):
    engine, processes, sync = started(transport=transport, hang_seconds=8, collective_seconds=20)
    sent.before[path] = lambda: processes.signal(victim, fault)
    sync.push()
    assert (sent.before, processes.starts) == ({}, [0, 1])
    assert generate_and_check(engine, folder, sent) == {processes.urls[1 - victim]}
    wait_until(lambda: engine._pool.ready)
    sync.push()
    assert generate_and_check(engine, folder, sent) == set(processes.urls.values())
    assert processes.starts == [0, 1, victim]


@pytest.mark.parametrize("offload", [slow(False), True])
def test_a_replacement_joins_a_long_rollout_and_no_token_is_sampled_twice(offload, started, folder, sent):
    engine, processes, sync = started(offload=offload, transport="ipc")
    buffer = RolloutBuffer(engine, replace(SAMPLING, max_new_tokens=60), seed=0, group_size=2)
    buffer.admit(enumerate(each.prompt_ids for each in requests()[:4]))
    engine._client.on_all("/slow_down", {"forward_sleep_time": 0.03})
    sent.before["/generate"] = lambda: processes.signal(1, signal.SIGKILL)
    at_pause = []

    def collect():
        try:
            while any(group.unfinished for group in buffer.groups.values()):
                buffer.poll()
        finally:
            buffer.pause()
            at_pause.append([done.ids.tolist() for group in buffer.groups.values() for done in group.responses])
            engine._client.on_all("/slow_down", {"forward_sleep_time": None})

    sync.with_restarts(collect, may_pause=True)
    paused, whole = at_pause
    assert any(0 < len(ids) < 60 for ids in paused)
    assert [ids[: len(start)] for start, ids in zip(paused, whole, strict=True)] == paused
    assert (processes.urls[1], "/generate") in sent
    assert_sampled_from(folder, [(group, done) for group in buffer.groups.values() for done in group.responses])
    assert processes.starts == [0, 1, 1]


@pytest.mark.slow
def test_a_rollout_that_has_no_restart_left_goes_on_without_a_pause(started, folder, sent):
    engine, processes, sync = started()
    processes.signal(0, signal.SIGKILL)
    engine.start(SAMPLING).pause()
    wait_until(lambda: engine._pool.ready)
    without_restarts = replace(sync, max_restarts=0)
    used = without_restarts.with_restarts(lambda: generate_and_check(engine, folder, sent), may_pause=True)
    assert used == {processes.urls[1]}


@pytest.mark.slow
def test_a_slow_server_keeps_its_files_when_another_is_lost_in_a_sync_by_disk(started, folder, sent, monkeypatch):
    engine, processes, sync = started(transport="disk")
    recorded = Client.send
    files_were_there = []

    async def send(client, target, path, body=None, long_timeout=False):
        if path == "/update_weights_from_disk" and target.url == processes.urls[1]:
            await asyncio.sleep(2)
            files_were_there.append(Path(body["model_path"]).exists())
        return await recorded(client, target, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)
    sent.before["/update_weights_from_disk"] = lambda: processes.signal(0, signal.SIGKILL)
    sync.push()
    assert set(files_were_there) == {True}
    assert generate_and_check(engine, folder, sent) == {processes.urls[1]}


@pytest.mark.slow
def test_a_request_that_kills_its_servers_does_not_go_round_them_all(started, monkeypatch):
    engine, processes, _ = started(count=4)
    honest = Client.send

    async def send(client, target, path, body=None, long_timeout=False):
        if path == "/generate":
            processes.signal(list(processes.urls.values()).index(target.url), signal.SIGKILL)
        return await honest(client, target, path, body, long_timeout)

    monkeypatch.setattr(Client, "send", send)
    with pytest.raises(ServerLostError, match="3 servers were lost as they generated a response to prompt 7"):
        engine.generate([replace(requests()[0], number=7)], SAMPLING)
    assert len(engine._pool.live) == 1


@pytest.mark.slow
def test_with_offload_a_server_starts_only_while_the_trainer_is_off_the_gpu(started, folder, sent):
    engine, processes, sync = started(offload=True, transport="ipc")
    sent.before["/release_memory_occupation"] = lambda: processes.signal(0, signal.SIGKILL)
    sync.sleep_engine()
    sync.push()
    assert processes.starts == [0, 1]
    processes.holds_starts = True
    assert generate_and_check(engine, folder, sent) == {processes.urls[1]}
    threading.Timer(2, processes.signal, [0, signal.SIGCONT]).start()
    sync.sleep_engine()  # The replacement must have freed its memory before the trainer comes back.
    assert {url for url, path in sent if path == "/release_memory_occupation"} == set(processes.urls.values())
    sync.push()
    assert generate_and_check(engine, folder, sent) == set(processes.urls.values())


@pytest.mark.slow
def test_all_servers_lost_at_once_are_all_replaced(started, folder, sent):
    engine, processes, sync = started()
    sent.before["/generate"] = lambda: [processes.signal(number, signal.SIGKILL) for number in (0, 1)]
    assert sync.with_restarts(lambda: generate_and_check(engine, folder, sent)) == set(processes.urls.values())
    assert sorted(processes.starts) == [0, 0, 1, 1]


@pytest.mark.slow
def test_a_replacement_that_cannot_start_is_given_up(started):
    engine, processes, _ = started(max_restarts=2)
    processes.kills_starts = True
    processes.signal(0, signal.SIGKILL)
    generation = engine.start(SAMPLING)
    with pytest.raises(EngineError, match=r"server 0 was killed\nGave up after rollout\.max_restarts=2"):
        wait_until(generation.poll)
    assert processes.starts == [0, 1, 0, 0]


@pytest.mark.slow
def test_a_server_of_the_users_own_that_comes_back_is_used_again(started, folder, sent):
    engine, processes, sync = started(attached=True, hang_seconds=6)
    sent.before["/generate"] = lambda: processes.signal(0, signal.SIGSTOP)
    generate_and_check(engine, folder, sent)
    sync.push()
    assert generate_and_check(engine, folder, sent) == {processes.urls[1]}
    processes.signal(0, signal.SIGCONT)
    wait_until(lambda: engine._pool.ready)
    sync.push()
    assert generate_and_check(engine, folder, sent) == set(processes.urls.values())
    assert processes.starts == [0, 1]
