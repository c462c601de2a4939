"""One of two real FP8 servers is killed. Its replacement starts with random values and scales."""

import signal
from contextlib import ExitStack, closing

import pytest

from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.opening import open_model
from rollout.sglang.checksums import read_checksums
from rollout.sglang.engine import SGLangEngine
from rollout.sglang.fp8 import Fp8Layout
from rollout.types import Sampling
from tests.cluster.test_lost_servers import ForkedProcesses, generate_and_check, sent  # noqa: F401
from tests.cluster.test_sglang_families import forks, server  # noqa: F401
from tests.cluster.test_weight_sync import update
from tests.support.engines import engine_settings
from tests.support.fp8_models import FP8, blocky, rounded_model
from tests.support.harness import configure, snapshot, start_policy, wait_until
from tests.support.published import rewritten

pytestmark = [pytest.mark.long, pytest.mark.slow]


@pytest.mark.parametrize(
    ("transport", "offload", "path"),
    [("delta", False, "/update_weights_from_distributed"), ("ipc", True, "/generate")],
)
def test_a_replacement_gets_the_trained_weights_in_fp8(transport, offload, path, tiny_model, server, sent, tmp_path):  # noqa: F811
    folder = blocky(tiny_model, "qwen3_moe_all_routed")
    config = configure(folder, FP8 | {"rollout.engine": "sglang", "optimizer.lr": 0.003})
    settings = engine_settings(
        folder,
        tmp_path / "sync",
        transport=transport,
        offload=offload,
        fp8=Fp8Layout(open_model(folder)),
        warm_ups=[Sampling(2, 1.0)],
        max_restarts=1,
        max_batch=2,
        collective_seconds=20,
    )
    processes = ForkedProcesses(lambda: server(folder, FP8))
    with ExitStack() as cleanup:
        policy = start_policy(config, cleanup.enter_context(closing(InProcess(Worker(config)))))
        cleanup.enter_context(processes.cleanup)
        servers = list(processes.start(range(2)).values())
        engine = cleanup.enter_context(closing(SGLangEngine(servers, settings, processes)))
        sync = WeightSync(policy, engine, offload, max_restarts=1)
        sync.sleep_engine()
        sync.push()
        untrained, _ = read_checksums(engine._client)

        sync.sleep_engine()
        update(policy)
        rounded = rounded_model(rewritten(folder, tmp_path / "updated", snapshot(policy)), tmp_path / "rounded")
        sent.before[path] = lambda: processes.signal(0, signal.SIGKILL)
        sync.push()
        assert processes.urls[1] in generate_and_check(engine, rounded, sent)
        assert (sent.before, processes.starts) == ({}, [0, 1, 0])
        (survivor,) = read_checksums(engine._client)
        assert survivor != untrained

        wait_until(lambda: engine._pool.ready)
        sync.sleep_engine()
        sync.push()
        assert read_checksums(engine._client) == [survivor, survivor]
        assert generate_and_check(engine, rounded, sent) == set(processes.urls.values())
        assert engine.usage().lost_servers == 1
