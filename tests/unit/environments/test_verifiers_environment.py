"""verifiers environments on the real library, against a scripted endpoint, and their tasks as a data source."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from megatron_rl.config import Config, config_tree
from megatron_rl.data import tasksets
from megatron_rl.data.problems import read_problems
from megatron_rl.environments import verifiers_environment
from megatron_rl.environments.verifiers_environment import EpisodeError, VerifiersEnvironment
from megatron_rl.utils.errors import ConfigError, DataError
from tests.support.harness import ROOT

pytestmark = pytest.mark.long
TASKSET = str(ROOT / "tests/support/guessing_taskset.py")
ELSEWHERE = "http://127.0.0.1:9/v1"
"""An address for configs that are only checked, and never played."""


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Undoes what loading a taskset changes in the process, and keeps the library's folders out of the user's home."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    monkeypatch.setattr(verifiers_environment, "ignore_slurms_warning", lambda: None)


@asynccontextmanager
async def endpoint(reply):
    """Yields a base URL. `reply` gets a request's key and body, and returns a message or an error response."""

    async def complete(request):
        message = await reply(request.headers["Authorization"].removeprefix("Bearer "), await request.json())
        if isinstance(message, web.Response):
            return message
        choice = {"index": 0, "delta": {"role": "assistant"} | message, "finish_reason": "stop"}
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "any", "choices": [choice]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        yield str(server.make_url("/v1"))


def row(number):
    return {"prompt": f"box {number}", "secret": f"word{number * 7}"}


def play(options, reply, rows):
    """Plays the rows at once. Row N has the key `keyN`."""

    async def scenario():
        environment = VerifiersEnvironment(TASKSET, options)
        async with endpoint(reply) as url:
            try:
                return await asyncio.gather(*(environment.play(each, url, f"key{n}") for n, each in enumerate(rows)))
            finally:
                await environment.close()

    return asyncio.run(scenario())


def test_episodes_run_at_once_with_their_own_keys():
    episodes = 34  # More than one of the library's proxies takes.
    barrier = asyncio.Barrier(episodes)

    async def reply(key, body):
        number = int(key.removeprefix("key"))
        assert body["messages"] == [{"role": "user", "content": f"box {number}"}]
        await barrier.wait()
        return {"content": f"word{number * 7}" if number % 2 else "no idea"}

    scores = play({}, reply, map(row, range(episodes)))
    assert scores == [{"score": 2 * (n % 2), "right": n % 2, "turns": 1} for n in range(episodes)]


def test_an_agent_that_is_not_trained_never_reaches_our_endpoint():
    ours = []

    async def policy(key, body):
        ours.append(body["messages"])
        return {"content": "word7"}

    async def user(key, body):
        assert (key, body["model"]) == ("EMPTY", "frozen")
        return {"content": "###DONE###" if body["messages"][-1]["content"] == "word7" else "What is in it?"}

    with pytest.raises(EpisodeError, match=r"user is not to be trained.*options\.user\.client\.base_url"):
        play({"id": "user-sim"}, policy, [row(1)])
    assert not ours

    async def scenario():
        async with endpoint(policy) as url, endpoint(user) as users_url:
            frozen = {"model": "frozen", "client": {"type": "eval", "base_url": users_url, "api_key_var": "NO_KEY"}}
            environment = VerifiersEnvironment(TASKSET, {"id": "user-sim", "user": frozen})
            scores = await environment.play(row(1), url, "key")
            await environment.close()
            return scores

    assert asyncio.run(scenario()) == {"score": 2, "right": 1, "turns": 1, "user_turns": 2}
    assert ours == [[{"role": "user", "content": "What is in it?"}]]


def test_several_attempts_give_their_mean():
    answers = ["word7", "no", "no", "no"]

    async def reply(key, body):
        return {"content": answers.pop()}

    [scores] = play({"id": "best-of-n", "agent": {"harness": {"id": None}}}, reply, [row(1)])
    assert (scores["score"], scores["pass_at_n"]) == (0.5, 1)


def test_an_episode_out_of_tokens_is_scored_and_one_with_another_error_fails():
    def refusing(code):
        async def reply(key, body):
            return web.json_response({"error": {"message": "no more", "code": code}}, status=400)

        return reply

    assert play({}, refusing("context_length_exceeded"), [row(1)]) == [{"score": 0, "right": 0, "turns": 0}]
    with pytest.raises(EpisodeError, match=r"ProviderError: upstream 400.*no more"):
        play({}, refusing("other"), [row(1)])


def test_a_cancelled_episode_leaves_nothing_behind_and_the_next_is_played(tmp_path):
    async def scenario():
        asked = asyncio.Event()
        released = asyncio.Event()

        async def reply(key, body):
            if key == "first":
                asked.set()
                await released.wait()
            return {"content": "word7"}

        environment = VerifiersEnvironment(TASKSET, {})
        async with endpoint(reply) as url:
            first = asyncio.create_task(environment.play(row(1), url, "first"))
            await asked.wait()
            assert list(tmp_path.glob("runtimes/subprocess/*"))
            first.cancel()
            await asyncio.wait([first])
            assert first.cancelled() and not list(tmp_path.glob("runtimes/subprocess/*"))
            released.set()
            assert (await environment.play(row(1), url, "second"))["score"] == 2
            await environment.close()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        (
            {"agent": {"harness": {"id": "bash"}}},
            r"bash runs the model's commands.*options\.agent\.runtime\.type",
            {"agent": {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}},
        ),
        (
            {"agent": {"harness": {"id": "codex"}, "runtime": {"type": "subprocess"}}},
            "codex needs a container",
            {"agent": {"harness": {"id": "codex"}, "runtime": {"type": "docker"}}},
        ),
        (
            {"taskset": {"task": {"judges": [{"id": "reference"}]}}},
            r"options\.taskset\.task\.judges\.0 would send episodes to https://",
            {"taskset": {"task": {"judges": [{"id": "reference", "base_url": ELSEWHERE}]}}},
        ),
        ({"agent": {"runtime": {"cpu": 2}}}, r"agent\.runtime would use prime's hosted sandboxes", {}),
        ({"agent": {"max_trns": 2}}, r"agent\.max_trns: Extra inputs", {"agent": {"max_turns": 2}}),
    ],
)
def test_options_that_are_unsafe_or_unknown_are_refused(options, cause, remedy):
    with pytest.raises(ConfigError, match=cause):
        VerifiersEnvironment(TASKSET, options)
    VerifiersEnvironment(TASKSET, remedy)


def test_a_reward_that_runs_programs_needs_a_chosen_runtime(tmp_path):
    source = Path(TASKSET).read_text().replace("right(self, trace: vf.Trace", "right(self, trace, runtime")
    (file := tmp_path / "running_taskset.py").write_text(source)
    with pytest.raises(ConfigError, match=r"GuessingTask\.right scores by running programs"):
        VerifiersEnvironment(str(file), {})
    VerifiersEnvironment(str(file), {"agent": {"runtime": {"type": "subprocess"}}})


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("someone/not-here@1.0", None, "needs the module not_here, which is not installed"),
        ("needy.py", "import absent_library", "needs the module absent_library"),
        ("old_style.py", "def load_environment(): ...", "load_environment function of earlier releases"),
        ("broken.py", "1 / 0", "ZeroDivisionError"),
        ("no_export.py", "", "defines no `__all__`"),
        ("My-Tasks.py", "", "must be lower-case"),
    ],
)
def test_a_taskset_that_cannot_be_loaded_is_named(tmp_path, name, source, cause):
    if source is not None:
        (tmp_path / name).write_text(source)
    with pytest.raises(ConfigError, match=cause):
        VerifiersEnvironment(name if source is None else str(tmp_path / name), {})


def test_the_openai_that_sglang_pins_is_named(monkeypatch):
    monkeypatch.setattr(tasksets.metadata, "version", lambda name: "2.8.0")
    with pytest.raises(ConfigError, match=r"needs openai 2\.54 or newer.*verifiers"):
        VerifiersEnvironment(TASKSET, {})


def configured(taskset, **data):
    environment = {"name": f"verifiers:{TASKSET}", "options": {"taskset": taskset}}
    return Config.model_validate({"model": {"path": "builtin:tiny-moe"}, "environment": environment, "data": data})


def prompts(config, source):
    return [problem.question for problem in read_problems(source, config.data)]


def test_the_tasks_are_the_default_data_and_follow_the_environments_options():
    config = configured({"boxes": 2}, eval={"path": f"verifiers:{TASKSET}", "split": "test"})
    assert prompts(config, config.data.train[0]) == ["box 0", "box 1"]
    assert prompts(config, config.data.eval[0]) == ["box 100", "box 101"]
    problem = next(read_problems(config.data.train[0], config.data))
    task = json.loads(json.dumps(problem.row))["task_data"]
    assert (problem.benchmark, task["secret"], task["system_prompt"]) == ("guessing_taskset", "word0", "Be brief.")
    saved = config_tree(config)
    assert Config.model_validate(saved).data == config.data
    saved["environment"]["options"]["taskset"]["boxes"] = 1
    assert prompts(config, Config.model_validate(saved).data.train[0]) == ["box 0"]


def test_an_endless_taskset_never_trains_on_its_held_out_tasks():
    source = {"path": f"verifiers:{TASKSET}"}
    config = configured({"boxes": None}, train=source | {"max_tasks": 2}, eval=[source, source | {"max_tasks": 1001}])
    assert prompts(config, config.data.train[0]) == ["box 1000", "box 1001"]
    assert prompts(config, config.data.eval[0]) == [f"box {number}" for number in range(200)]
    with pytest.raises(DataError, match="only 1000 of its tasks are held out"):
        prompts(config, config.data.eval[1])


def test_a_source_that_does_not_fit_the_environment_is_refused():
    with pytest.raises(ValueError, match=r"cannot play the tasks of verifiers:other\. .*data\.train and data\.eval"):
        configured({}, train="verifiers:other")
    with pytest.raises(ValueError, match=r"data\.instruction has no effect on a verifiers environment"):
        configured({}, instruction="Think.")
    config = configured({}, train={"path": f"verifiers:{TASKSET}", "subset": "hard"})
    with pytest.raises(DataError, match="subset: Extra inputs"):
        prompts(config, config.data.train[0])
