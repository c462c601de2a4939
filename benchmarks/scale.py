"""The parts of a cluster-sized step that one machine can run at full size.

    python benchmarks/scale.py [driver] [requests] [routes] [loss] [sync] [links] [ranks]

Each case runs in a process of its own, so that its peak memory is its own. All stay on loopback.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from allocations import peak_tensor_bytes
from stand_in import MODEL, stand_in_server
from sync_links import links
from sync_ranks import ranks

from megatron_rl.algorithms.advantages import estimate_advantages
from megatron_rl.algorithms.weighting import into_mini_batches
from megatron_rl.batching.packs import build_packs
from megatron_rl.batching.planning import PackingRules
from megatron_rl.batching.rank_batches import split_over_ranks
from megatron_rl.config import Config
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.runtime.flops import attention_pair_cost
from megatron_rl.runtime.hardware import peak_memory
from megatron_rl.trainer.job import train
from megatron_rl.workers.ray_cluster import connect_to_ray
from moe.scratch import write_random_model
from rollout.engine import Meter, Replies
from rollout.sglang.client import Client, Server
from rollout.sglang.generation import SGLangGeneration
from rollout.sglang.replies import ReplyParser, ReplyReader, ServerLimits, request_reply
from rollout.types import Request, Sample, Sampling

RANKS = 64
type Figures = dict[str, float]


def peak_gib() -> float:
    return peak_memory(torch.device("cpu")) / 2**30


def driver(responses: int, group_size: int, mean_length: int, longest: int, updates: int, share: bool) -> Figures:
    """From graded samples to each rank's bytes. Lengths are log-normal, and C3PO's budget takes 95% of the tokens."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(mean_length) - 0.1, 0.5, responses), 16, longest).astype(int).tolist()
    prompts = [np.ones(rng.integers(50, 500), np.int32) for _ in range(responses // group_size)]
    # Past 200M tokens they are views of one array, or the samples alone would fill this machine.
    own: Any = np.copy if sum(lengths) < 2e8 else np.asarray
    ids = np.ones(longest, np.int32)
    logprobs = np.ones(longest, np.float32)
    samples = [
        Sample(n // group_size, prompts[n // group_size], own(ids[:size]), n % 3 % 2, own(logprobs[:size]))
        for n, size in enumerate(lengths)
    ]
    algorithm = AlgorithmConfig(
        name="c3po", token_budget=int(0.95 * sum(lengths) / updates), updates_per_rollout=updates
    )
    cost = attention_pair_cost(MODEL)
    rules = PackingRules(token_cap=32768, share_prompts=share, ranks=RANKS, pack_multiple=4, pair_cost=cost)
    start = time.perf_counter()
    advantages, _ = estimate_advantages(samples, algorithm, None, None)
    splits = [split_over_ranks(examples, rules) for examples in into_mini_batches(samples, advantages, algorithm)]
    planned = time.perf_counter()
    sent = sum(len(pickle.dumps(share, 5)) for shares in splits for share in shares)
    figures = {"tokens": sum(lengths), "planning_seconds": planned - start, "seconds": time.perf_counter() - start}
    figures |= {"peak_gib": peak_gib(), "sent_gib": sent / 2**30}
    start = time.perf_counter()
    packs = [pack for shares in splits for pack in build_packs(shares[0])]
    figures["first_ranks_packing_seconds"] = time.perf_counter() - start
    figures["its_padding_percent"] = 100 * np.mean(np.concatenate([pack.router_weights for pack in packs]) == 0)
    work = np.array([[sum(run.cost for plan in share.plans for run in plan) for share in shares] for shares in splits])
    return figures | {"busiest_rank_over_mean_percent": 100 * (work.max(1) / work.mean(1) - 1).max()}


def _generate(url: str, count: int, sampling: Sampling, reply_reader: ReplyReader) -> tuple[Replies, list[float]]:
    """The replies, and the time at which the trainer had each."""
    reader = ReplyParser(sampling, ServerLimits(model=MODEL, prompt_tokens=10**6, total_tokens=10**6, routes=True), "1")
    replies: Replies = []
    arrivals: list[float] = []
    with closing(Client([Server(url)], 600, 600)) as client:
        generation = SGLangGeneration(client, reader, reply_reader, count, [Meter()])
        generation.add([Request(np.full(200, number // 16, np.int32), number) for number in range(count)])
        while len(replies) < count:
            replies += generation.poll()
            arrivals += [time.time()] * (len(replies) - len(arrivals))
        generation.pause()
    return replies, arrivals


def _reply_reader(on_ray: bool) -> ReplyReader:
    if not on_ray:
        return request_reply
    connect_to_ray(None)
    from megatron_rl.workers.ray_readers import RayReplyReaders

    return RayReplyReaders(600, 600)


def requests(count: int, tokens: int, per_second: int, on_ray: bool) -> Figures:
    """The server holds all requests, and then answers at this rate. It sends the time of each answer as a log-prob."""
    reply_reader = _reply_reader(on_ray)
    with stand_in_server(hold=count, per_second=per_second) as (url, facts):
        start = time.time()
        cpu = time.process_time()
        replies, arrivals = _generate(url, count, Sampling(tokens, 1.0, routes=on_ray), reply_reader)
        cpu = time.process_time() - cpu
        seen = facts()
    lags = np.array(arrivals) - [seen["all_held_at"] - float(reply.logprobs[0]) for _, reply in replies]
    figures = {"most_in_flight": seen["most_in_flight"], "seconds_to_send_all": seen["all_held_at"] - start}
    figures |= {"median_lag_seconds": np.median(lags), "longest_lag_seconds": lags.max()}
    return figures | {"tokens_per_driver_cpu_second": count * tokens / cpu, "peak_gib": peak_gib()}


def routes(count: int, tokens: int, on_ray: bool) -> Figures:
    """The growth of the driver's memory, once it holds a step's responses with Ling-lite's routes."""
    reply_reader = _reply_reader(on_ray)
    with stand_in_server(hold=0, per_second=0) as (url, _):
        _generate(url, 1, Sampling(8, 1.0, routes=True), reply_reader)
        before = psutil.Process().memory_info().rss
        replies = [
            pair
            for _ in range(count // 8)
            for pair in _generate(url, 8, Sampling(tokens, 1.0, routes=True), reply_reader)[0]
        ]
        grown = psutil.Process().memory_info().rss - before
    size = np.asarray(replies[0][1].routes).nbytes
    return {"routes_mib": count * size / 2**20, "driver_growth_mib": grown / 2**20}


def loss(tokens: int, chunk: int) -> Figures:
    """The output head's forward and backward pass, at a vocabulary of 150,000."""
    from megatron_rl.actor.compat import import_megatron

    import_megatron(torch.device("cpu"))
    from megatron_rl.actor.head import Head, _ChunkedHead
    from moe.precision import Precision

    hidden, weight = (torch.randn(rows, 16, requires_grad=True) for rows in (tokens, 150_000))
    head = Head(MODEL, 1.0, chunk, Precision())
    alone = mock.Mock(size=lambda: 1)
    arguments = (hidden, weight, torch.arange(tokens), head, alone, None, None)
    peak = peak_tensor_bytes(lambda: torch.cat(_ChunkedHead.apply(*arguments)).sum().backward())
    return {"peak_mib": peak / 2**20, "whole_logits_mib": tokens * 150_000 * 4 / 2**20}


def sync(expert_width: int) -> Figures:
    """One step on real SGLang, with 48 layers of 128 experts."""
    send = Client.send
    paths = []

    async def counted(client: Client, server: Server, path: str, *arguments: Any) -> Any:
        paths.append(path)
        return await send(client, server, path, *arguments)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Client, "send", counted):
        shape = {"num_hidden_layers": 48, "num_experts": 128, "hidden_size": 64, "moe_intermediate_size": expert_width}
        write_random_model(model := Path(folder, "model"), **shape)  # type: ignore[arg-type]
        rollout = {"engine": "sglang", "placement": "disaggregated", "prompts": 1, "group_size": 2, "max_new_tokens": 2}
        config = {"model": {"path": str(model)}, "data": {"train": "builtin:mini-math"}, "rollout": rollout}
        config |= {"trainer": {"steps": 1, "output_dir": folder + "/run"}, "optimizer": {"name": "sgd"}}
        with mock.patch("megatron_rl.trainer.checkpointer.Checkpointer.save_if_due"):  # No checkpoint.
            train(Config.model_validate(config))
        seconds = json.loads(Path(folder, "run/metrics.jsonl").read_text())["time/sync"]
        size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    last = paths[len(paths) - paths[::-1].index("/begin_weight_update") :]
    updates = sum(path.startswith("/update_weights") for path in last)
    return {"tensors": 48 * (128 * 3 + 9) + 3, "mib": size / 2**20, "update_requests": updates, "seconds": seconds}


CASES: dict[Callable[..., Figures], list[tuple[Any, ...]]] = {
    driver: [
        (8192, 16, 12000, 24576, 1, False),
        (8192, 16, 12000, 24576, 8, False),
        (81920, 16, 12000, 24576, 1, False),
        (65536, 512, 2000, 14336, 4, False),
        (65536, 512, 2000, 14336, 4, True),
        (655360, 512, 2000, 14336, 4, False),
    ],
    requests: [(8192, 2000, 400, False), (8192, 64, 400, True)],
    routes: [(128, tokens, on_ray) for on_ray in (False, True) for tokens in (2000, 12000)],
    loss: [(512, 128), (4096, 128), (4096, 512)],
    sync: [(16,), (128,)],
    # The speeds, in GB/s, are those of an H800's and a B300's network port and NVLink.
    links: [
        ("ring-lite", [], 50, 200),
        ("deepseek-v3", [], 100, 900),
        ("deepseek-v3", ["rollout.tp=32", "rollout.ep=32", "rollout.engines=8"], 100, 900),
        ("deepseek-v3", ["rollout.ep=1"], 100, 900),
        ("deepseek-v3", ["rollout.quantization=fp8"], 100, 900),
    ],
    ranks: [(4,)],
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        figures = globals()[sys.argv[2]](*json.loads(sys.argv[3]))
        print(f"{sys.argv[2]}{sys.argv[3]}:", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    else:
        for case in (case for case in CASES if case.__name__ in sys.argv[1:] or len(sys.argv) == 1):
            for arguments in CASES[case]:
                subprocess.run([sys.executable, __file__, "--case", case.__name__, json.dumps(arguments)], check=True)
