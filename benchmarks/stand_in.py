"""A server on loopback that answers /generate as SGLang does for Ling-lite, without a model."""

import asyncio
import base64
import json
import multiprocessing
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from aiohttp import web

from megatron_rl.tools.plan.shapes import PUBLISHED
from moe.families import read_config

MODEL = read_config(PUBLISHED["inclusionAI/Ling-lite-1.5"], "Ling-lite")[0]


@contextmanager
def stand_in_server(hold: int, per_second: int) -> Iterator[tuple[str, Callable[[], dict[str, float]]]]:
    """It answers once `hold` requests wait. Gives its URL, and a function that asks what it has seen."""
    context = multiprocessing.get_context("spawn")
    facts = context.Array("d", 2)
    ready = context.Event()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        (process := context.Process(target=_serve, args=(listener, hold, per_second, facts, ready))).start()
        try:
            assert ready.wait(120)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield url, lambda: {"most_in_flight": facts[0], "all_held_at": facts[1]}
        finally:
            process.kill()


@cache
def _rest_of_reply(prompt: int, tokens: int, with_routes: bool) -> bytes:
    assert MODEL.experts
    routes = np.tile(np.arange(MODEL.experts.top_k, dtype="<i4"), (prompt + tokens - 1) * MODEL.layers * with_routes)
    info = {
        "finish_reason": {"type": "length"},
        "weight_version": "1",
        "routed_experts": base64.b64encode(routes).decode(),
    }
    return (", [-0.12345678901234567, 123456, null]" * (tokens - 1) + "], " + json.dumps(info)[1:] + "}").encode()


def _serve(listener: socket.socket, hold: int, per_second: int, facts: Any, ready: Any) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    all_held = asyncio.Event()
    arrived = 0

    async def generate(request: web.Request) -> web.Response:
        nonlocal arrived
        body = await request.json()
        due = 0.0
        if hold:
            arrived, due = arrived + 1, (arrived + 1) / per_second
            if arrived == hold:
                facts[:] = [arrived, time.time()]
                all_held.set()
            await all_held.wait()
            await asyncio.sleep(facts[1] + due - time.time())
        sizes = len(body["input_ids"]), body["sampling_params"]["max_new_tokens"], "return_routed_experts" in body
        first = f'{{"meta_info": {{"output_token_logprobs": [[{-due}, 1, null]'
        return web.Response(body=first.encode() + _rest_of_reply(*sizes))

    app = web.Application()
    app.router.add_post("/generate", generate)
    web.run_app(app, sock=listener, backlog=4096, print=lambda _: ready.set(), access_log=None)
