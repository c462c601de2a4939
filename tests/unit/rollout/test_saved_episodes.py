"""Rollout files of branching episodes: each line alone, and what a replay, `score` and the report make of them."""

import base64
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_rl.cli.arguments import load_for_files
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.tools.report.samples import _saved_groups
from megatron_rl.tools.responses import read_responses
from megatron_rl.tracking.saved_rollouts import context_fields
from moe.errors import InputError
from moe.opening import open_model
from rollout.remote_arrays import RemoteArray
from rollout.replay import read_samples, write_samples
from tests.support.harness import ROOT, read_rows, write_rows
from tests.support.trees import (
    as_from_an_engine,
    branching_samples,
    parents_of,
    random_episode,
    sampled_places,
    sequences_in,
)

TOKENIZER = SimpleNamespace(decode_all=str)


@pytest.fixture
def model(tiny_model):
    return open_model(tiny_model("qwen3_moe")).architecture


def saved(file, samples):
    """A token's advantage is its place."""
    advantages = [np.array(sampled_places(sample)) for sample in samples]
    write_samples(file, samples, context_fields(samples, advantages, {}, TOKENIZER), routes=True)
    return read_rows(file)


def random_episodes(model):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(9, size=size, dtype=np.int32) for size in (1, 4, 4)]
    samples = [random_episode(rng, number // 4, prompts[rng.integers(3)]) for number in range(80)]
    samples = [replace(each, token_rewards=rng.random(each.size, np.float32)) for each in samples]
    return as_from_an_engine(samples, model.experts)


def test_each_line_holds_its_true_context_and_its_own_tokens(model, tmp_path):
    samples = random_episodes(model)
    remote = [replace(sample, routes=RemoteArray((sample.routes.copy,))) for sample in samples]
    lines = iter(saved(tmp_path / "saved.jsonl", remote))
    for number, sample in enumerate(samples):
        ids, prompt = np.append(sample.prompt_ids, sample.response_ids), len(sample.prompt_ids)
        for path, trained in sequences_in(sample):
            line = next(lines)
            own = np.array(line["sampled"], bool)
            assert line["prompt_ids"] + line["response_ids"] == ids[path].tolist()
            assert np.array(path[len(line["prompt_ids"]) :])[own].tolist() == trained == line["advantage"]
            assert own[0] or line["prompt_ids"] == sample.prompt_ids.tolist()
            assert np.array(line["logprobs"])[own].tolist() == sample.logprobs[np.array(trained) - prompt].tolist()
            assert line["token_rewards"] == [sample.token_rewards[sampled_places(sample).index(n)] for n in trained]
            assert base64.b64decode(line["routes"]) == sample.routes[np.array(path[1:]) - 1].tobytes()
            assert (line["reward"], line["prompt"]) == (sample.reward, str(sample.prompt_ids))
            assert line.get("episode", None if sample.branches else number % 4) == number % 4
    assert next(lines, None) is None


def test_a_replay_gets_back_each_episode(model, tmp_path):
    samples = random_episodes(model)
    saved(tmp_path / "saved.jsonl", samples)
    for sample, read in zip(samples, read_samples(tmp_path / "saved.jsonl", model, {}), strict=True):
        for name in ("group", "reward", "prompt_ids", "response_ids", "token_rewards"):
            assert np.array_equal(getattr(read, name), getattr(sample, name)), name
        assert (parents_of(read), sampled_places(read)) == (parents_of(sample), sampled_places(sample))
        assert np.array_equal(read.logprobs[sample.sampled], sample.logprobs[sample.sampled])
        has_meaning = np.array(parents_of(sample)[1:]) >= 0
        assert np.array_equal(read.routes[has_meaning], sample.routes[has_meaning])


def test_only_lines_that_need_it_name_their_episode(tmp_path):
    branching, other_prompt, *_, plain, _, _ = branching_samples()
    same_prompt = replace(plain, prompt_ids=branching.prompt_ids.copy())
    other_group = [replace(sample, group=1) for sample in (same_prompt, other_prompt)]
    lines = saved(tmp_path / "saved.jsonl", [same_prompt, branching, same_prompt, *other_group])
    named = [(line.get("episode"), "places" in line) for line in lines]
    assert named == [(None, False), *[(1, True)] * len(sequences_in(branching)), (None, False), (0, False), (1, False)]


def documented_lines():
    return [*map(json.loads, re.findall(r'^\{"group": 0, "episode".*', (ROOT / "docs/runs.md").read_text(), re.M))]


@pytest.mark.parametrize("change", [{}, {"places": None}], ids=["with places", "without"])
def test_the_manuals_lines_make_one_episode(model, tmp_path, change):
    first, second = (line | change for line in documented_lines())
    between = {"group": 0, "prompt_ids": [3], "response_ids": [4], "reward": 0}
    episode, _ = read_samples(write_rows(tmp_path / "saved.jsonl", [first, between, second]), model, {})
    assert (episode.prompt_ids.tolist(), episode.response_ids.tolist()) == ([1, 5], [7, 8, 2, 9, 4, 2])
    assert (episode.branches, sampled_places(episode)) == (((5, 2),), [2, 3, 4, 6, 7])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": 0}, "line 1: the lines of this episode do not fit together: they differ in reward"),
        ({"logprobs": [-1, -1]}, "only some have logprobs"),
        ({"places": None}, "only some have places"),
        ({"places": [[0, 3], [5, 9]]}, "line 2: places should be rising pairs .* cover 6 tokens"),
        ({"places": [[5, 8], [0, 3]]}, "line 2: places should be rising"),
        ({"places": [[0, 3], [5, 2**40]]}, "line 2: places: Input should be less than"),
        ({"places": [[0, 3], [10**9, 10**9 + 3]]}, "leave gaps, so a line is missing"),
        ({"episode": 1}, "line 2: .* leave gaps, so a line is missing"),
        ({"prompt_ids": [1, 6, 7, 9]}, "different tokens at or before one of their places"),
        ({"prompt_ids": [1, 5], "response_ids": [7, 9, 4, 2]}, "each token to one response at most"),
    ],
)
def test_lines_that_make_no_episode_are_refused(model, tmp_path, change, message):
    first, second = documented_lines()
    with pytest.raises(InputError, match=message):
        read_samples(write_rows(tmp_path / "saved.jsonl", [first, second | change]), model, {})


def test_score_and_the_report_count_an_episode_once(tmp_path):
    samples = [replace(sample, text=f"text {number}") for number, sample in enumerate(branching_samples())]
    for name, own in (("a", samples), ("b", samples[-2:])):
        lines = saved(tmp_path / f"{name}.jsonl", own)
        write_rows(tmp_path / f"{name}.jsonl", [line | {"answer": "1"} for line in lines])
    write_rows(tmp_path / "c.jsonl", read_rows(tmp_path / "b.jsonl")[-2:])  # The same episode again, in the next file.
    config = load_for_files([str(tmp_path / "*.jsonl")], None)
    responses = [(row.response.text, row.response.tokens) for row in read_responses(config, Rubric(config))]
    assert responses == [(sample.text, sample.size) for sample in (*samples, *samples[-2:], samples[-1])]

    large, small = _saved_groups(tmp_path / "a.jsonl")
    assert (large["size"], small["size"]) == (5, 2)
    shown = {response["text"]: response["advantage"] for response in small["responses"]}
    assert shown == {sample.text: np.mean(sampled_places(sample)) for sample in samples[-2:]}
