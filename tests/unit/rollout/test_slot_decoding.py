"""The embedded engine's path for GPUs, on the CPU: steps of a fixed shape, recorded once and then replayed."""

import logging
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.workloads import WORKLOADS, Job, ending_on_time
from megatron_rl.trainer.engines import slot_plan
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import ConfigError
from moe import paged_cache
from moe.errors import EngineError
from moe.fp8 import dequantize, quantize
from moe.opening import open_model
from moe.precision import Precision
from rollout.buffer import RolloutBuffer, response_seeds
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.embedded.device_sampling import inverted
from rollout.embedded.slots import SlotPlan
from rollout.stop_strings import StopStrings
from rollout.types import Request, Sampling
from tests.support import tiny
from tests.support.harness import configure, read_rows
from tests.support.references import (
    load_reference,
    response_distributions,
    response_logprobs,
    routes_of,
    stored_tensors,
)
from tests.support.replayed_graphs import graphs_on_the_cpu
from tests.support.sampling_masks import assert_drawn_from, sets_of
from tests.support.tiny import STOPS, interleaved_requests

EACH_KIND = ["deepseek_v3", "qwen3_next", "gpt_oss", "gemma2"]
STRINGS = StopStrings(["..", "a.b"], [b"ab."[token % 7 % 3 :][:1] for token in range(tiny.VOCABULARY)])


@pytest.fixture(autouse=True)
def counts():
    with graphs_on_the_cpu() as counts:
        yield counts


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3_moe")


def start_engine(folder, decoding="graphs", weights=None, **options):
    model = open_model(folder)
    decoder = Decoder(model.architecture, torch.device("cpu"), torch.float32, Precision())
    engine = EmbeddedEngine(decoder, model.table, decoding=decoding, **options)
    engine.load_weights([list((weights or stored_tensors(folder)).items())])
    return engine


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one.ids.tolist(), one.ending) == (other.ids.tolist(), other.ending)
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)
        np.testing.assert_array_equal(one.routes, other.routes, strict=True)
        assert (one.sampling_mask and sets_of(one)) == (other.sampling_mask and sets_of(other))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in EACH_KIND else pytest.mark.slow) for name in tiny.FAMILIES]
)
def test_log_probs_and_routes_match_transformers_as_rows_come_and_go(tiny_model, counts, family):
    folder = tiny_model(family, max_position_embeddings=1024)
    long_prompt = np.random.default_rng(0).integers(1000, size=145, dtype=np.int32)
    late = [Request(long_prompt, 0), Request(long_prompt, 1), Request(long_prompt[:1], 2), Request(long_prompt[:1], 3)]
    requests = [*interleaved_requests()[:10], *late]
    stops = frozenset(range(0, 1000, 50))
    sampling = Sampling(36, 0.8, stops, routes=True)
    completions = start_engine(folder, max_batch=8).generate(requests, sampling)
    assert counts["replays"] > 10 * counts["captures"] > 0
    assert {done.ending for done in completions} == {"stop", "length"}
    reference = load_reference(folder)
    for request, done in zip(requests, completions, strict=True):
        assert not stops & set(done.ids[:-1])
        assert len(done.ids) == 36 if done.truncated else done.ids[-1] in stops
        with torch.no_grad():
            expected, _, routing = response_distributions(reference, request.prompt_ids, done.ids, 0.8)
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)
        if routing:
            np.testing.assert_array_equal(np.sort(done.routes), np.sort(routes_of(routing)))


@pytest.mark.parametrize("decoding", ["slots", "graphs"])
def test_rows_with_settings_of_their_own_get_the_tokens_that_batches_give_them(folder, decoding):
    usual = Sampling(20, 1.0, STOPS, routes=True)
    settings = [
        None,
        replace(usual, temperature=0.0, top_k=3, for_training=True),
        replace(usual, max_new_tokens=1),
        replace(usual, temperature=0.7, top_k=5),
        replace(usual, top_k=40, top_p=0.1, for_training=True),
        replace(usual, top_p=0.3, for_training=True),
        replace(usual, stop_token_ids=frozenset(range(0, 1000, 9))),
        replace(usual, stop_token_ids=frozenset(), stop_strings=STRINGS, top_k=9, for_training=True),
    ]
    requests = [replace(each, sampling=own) for each, own in zip(interleaved_requests(), 2 * settings, strict=False)]
    completions = start_engine(folder, decoding, max_batch=12).generate(requests, usual)
    assert_same(completions, start_engine(folder, "batches").generate(requests, usual))
    assert completions[7].ending == "stop"


@pytest.mark.parametrize(("top_p", "top_k"), [(0.2, None), (0.2, 5)])
def test_sampling_masks_are_the_sets_that_the_limits_leave(folder, top_p, top_k):
    sampling = Sampling(20, 0.8, STOPS, top_p, top_k, for_training=True)
    requests = interleaved_requests()[:5]
    reference = load_reference(folder)
    for request, done in zip(requests, start_engine(folder).generate(requests, sampling), strict=True):
        assert all(sets_of(done))
        assert_drawn_from(sets_of(done), reference, request.prompt_ids, done.ids, done.logprobs, sampling)


def test_a_draw_falls_on_the_token_where_the_running_sum_passes_it():
    rng = np.random.default_rng(0)
    weights = (rng.random((500, 1003)) * (rng.random((500, 1003)) < 0.02)).astype(np.float32)
    weights[::2, :300] = weights[::2, 700:] = 0
    weights[:, 500] = 0.5
    draws = np.append([0, 0, 1 - 2**-53, 1 - 2**-53], rng.random(496))
    sums = weights.cumsum(1, dtype=np.float64)
    tokens, totals = inverted(torch.from_numpy(weights), torch.from_numpy(draws))
    np.testing.assert_array_equal(tokens, (sums / sums[:, -1:] <= draws[:, None]).sum(1))
    np.testing.assert_allclose(totals, sums[:, -1], rtol=1e-6)


def test_pauses_and_late_arrivals_change_no_token_route_or_mask(tiny_model):
    folder = tiny_model("qwen3_next", max_position_embeddings=1024)
    strings = StopStrings(["..."], [b"a" if token % 3 else b"." for token in range(tiny.VOCABULARY)])
    sampling = Sampling(40, 1.0, top_k=50, routes=True, stop_strings=strings, for_training=True)
    prompts = list(enumerate(request.prompt_ids for request in interleaved_requests()[:4]))
    pool = RolloutBuffer(start_engine(folder, max_batch=8), sampling, 0, 3)
    paused = 0
    for turn in range(12):
        pool.admit(prompts[turn:][:1])
        pool.poll()
        if turn % 2:
            pool.pause()
            responses = [each for group in pool.groups.values() for each in group.responses]
            paused += sum(each.ending is None and each.size > 0 for each in responses)
    assert paused > 2
    whole = start_engine(folder, "batches")
    for number, prompt in prompts:
        requests = [Request(prompt, seed) for seed in response_seeds(0, number, 3)]
        assert_same(pool.groups[number].responses, whole.generate(requests, sampling))


def test_a_waiting_request_takes_the_first_slot_that_is_free(folder):
    short, *long = interleaved_requests()[:9]
    generation = start_engine(folder, max_batch=8).start(Sampling(40, 1.0))
    generation.add([replace(short, sampling=Sampling(2, 1.0)), *long])
    assert len(generation.poll()) == 1
    generation.poll()
    assert {request: len(done.ids) for request, done in generation.unfinished()} == {
        request: 16 if request is long[-1] else 32 for request in long
    }


@pytest.mark.parametrize(("waiting", "running"), [(1, 32), (2, 31)])
def test_a_queue_waits_for_a_sixteenth_of_the_slots_unless_all_of_it_fits(folder, waiting, running):
    prompt = np.array([5, 17], np.int32)
    generation = start_engine(folder, max_batch=32).start(Sampling(40, 1.0))
    generation.add([Request(prompt, 0, sampling=Sampling(1, 1.0)), *(Request(prompt, n) for n in range(31 + waiting))])
    generation.poll()
    generation.poll()
    assert len(generation.unfinished()) == running


@pytest.mark.parametrize("family", ["ling_lite", "llama"])  # A normalised head, and a tied one.
def test_old_graphs_see_new_weights_and_their_fp8_rounding(tiny_model, counts, family):
    folder = tiny_model(family)
    tensors = stored_tensors(folder)
    rounded = {name for name in tensors if name.endswith("up_proj.weight")}
    assert rounded
    others = {name: tensor.flip(-1) * 2 for name, tensor in tensors.items()}
    engine = start_engine(folder, weights=others, rounded=rounded)
    requests, sampling = interleaved_requests()[:3], Sampling(6, 1.0)
    engine.generate(requests, sampling)
    captures = counts["captures"]
    engine.load_weights([list(tensors.items())])
    completions = engine.generate(requests, sampling)
    assert counts["captures"] == captures
    tensors |= {name: dequantize(*quantize(tensors[name]), torch.float32) for name in rounded}
    assert_same(completions, start_engine(folder, "batches", tensors).generate(requests, sampling))


def test_damaged_weights_are_reported_and_leave_nothing_behind(folder):
    tensors = stored_tensors(folder)
    engine = start_engine(folder, weights={name: tensor * torch.nan for name, tensor in tensors.items()})
    requests, sampling = interleaved_requests()[:4], Sampling(5, 1.0, top_k=4, for_training=True)
    with pytest.raises(EngineError, match="not finite"):
        engine.generate(requests, sampling)
    engine.load_weights([list(tensors.items())])
    assert_same(
        engine.generate(requests[1:], sampling), start_engine(folder, "batches").generate(requests[1:], sampling)
    )


def test_a_background_thread_captures_nothing_and_the_next_start_makes_up_for_it(folder, counts):
    engine = start_engine(folder)
    for captures, replays in ((0, 0), (1, 5)):
        generation = engine.start(Sampling(5, 1.0))
        generation.add(interleaved_requests()[:3])
        assert len(generation.poll(unattended=True)) == 3
        generation.pause()
        assert (counts["captures"], counts["replays"]) == (captures, replays)


def test_two_generations_at_once_keep_apart(folder):
    engine = start_engine(folder)
    requests, sampling = interleaved_requests()[:2], Sampling(20, 1.0)
    first = engine.start(sampling)
    first.add(requests[:1])
    assert not first.poll()
    [second] = engine.generate(requests[1:], sampling)
    [(_, done)] = first.poll()
    assert_same([done, second], start_engine(folder, "batches").generate(requests, sampling))


def cached_tokens(engine):
    return len(engine._idle_slots.caches[0]._tokens)


def test_the_cache_follows_the_real_lengths_and_holds_a_groups_prompt_once(folder):
    engine = start_engine(folder, "slots", max_batch=8)
    prompt = np.arange(161, dtype=np.int32)
    requests = [Request(prompt, seed) for seed in range(40)]
    completions = engine.generate(requests, Sampling(100_000, 1.0, frozenset(range(900))))
    assert max(len(done.ids) for done in completions) <= 16
    assert cached_tokens(engine) <= 1.5 * (160 + 8 * 16 + 16)


@pytest.mark.parametrize("max_batch", [6, 4])
def test_a_step_of_the_longest_responses_fits_the_plan_and_a_longer_evaluation_is_not_kept(folder, max_batch):
    sizes = {"prompts": 2, "group_size": 3, "max_new_tokens": 17, "max_batch": max_batch}
    plan = slot_plan(configure(folder, {"rollout": sizes, "data.max_prompt_tokens": 34}))
    engine = start_engine(folder, "slots", max_batch=max_batch, plan=plan)
    requests = [Request(np.arange(34, dtype=np.int32) + seed // 3, seed) for seed in range(6)]
    engine.generate(requests, Sampling(17, 1.0))
    assert 0.5 * plan.tokens < cached_tokens(engine) <= plan.tokens
    engine.generate(requests[:4], Sampling(90, 1.0))
    assert engine._idle_slots is None


@pytest.mark.slow
def test_a_run_with_episodes_and_route_replay_trains_as_it_does_in_batches(folder, settings, tmp_path, counts):
    def engine_with(decoding):
        return lambda *arguments, **options: EmbeddedEngine(*arguments, **options | {"decoding": decoding})

    runs = []
    for decoding in ("batches", "graphs"):
        own = {"trainer.output_dir": tmp_path / decoding, "trainer.steps": 2, "rollout.top_k": 400}
        with mock.patch("megatron_rl.trainer.engines.EmbeddedEngine", engine_with(decoding)):
            train(configure(folder, settings | tiny.EPISODES | own))
        runs.append(read_rows(tmp_path / decoding / "metrics.jsonl"))
    assert counts["replays"]
    for expected, actual in zip(*runs, strict=True):
        for name in ("train/tokens", "train/grad_norm", "train/kept_ids"):
            assert actual[name] == pytest.approx(expected[name], rel=1e-4)


def test_sglang_refuses_the_key_for_graphs(folder):
    with pytest.raises(ConfigError, match=r"rollout\.cuda_graphs.*no effect"):
        configure(folder, {"rollout.engine": "sglang", "rollout.cuda_graphs": False})


def test_more_rows_than_planned_are_not_kept(folder):
    engine = start_engine(folder, "slots", plan=SlotPlan(rows=4, tokens=10**6))
    engine.generate(interleaved_requests()[:5], Sampling(1, 1.0))
    assert engine._idle_slots is None


def test_without_its_kernel_the_engine_says_so_once_and_decodes_in_batches(folder, counts, monkeypatch, caplog):
    def refuse(*_):
        raise paged_cache.KernelError("no C compiler")

    monkeypatch.setattr(paged_cache, "_gathered", refuse)
    monkeypatch.setattr("rollout.embedded.engine._log", logging.getLogger("captured"))
    engine = start_engine(folder)
    request = interleaved_requests()[0]
    for _ in range(2):
        [done] = engine.generate([request], Sampling(3, 1.0))
    assert caplog.messages == ["The embedded engine decodes without CUDA graphs, which is slower: no C compiler."]
    assert not counts
    expected = response_logprobs(load_reference(folder), request.prompt_ids, done.ids)
    np.testing.assert_allclose(done.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("decoding", ["batches", "graphs"])
def test_the_benchmark_ends_responses_at_its_lengths(folder, monkeypatch, decoding):
    lengths = [3, 20, 1, 16, 17, 9]
    monkeypatch.setitem(WORKLOADS, "short", replace(WORKLOADS["moe"], prompts=2, group_size=3, lengths=lengths))
    requests = [Request(np.array([5, seed // 3], np.int32), seed, number=2 + seed // 3) for seed in range(6)]
    with ending_on_time(Job("short", "ours", "", "", "float32", 1, 1, "", 1), tiny.EOS):
        completions = start_engine(folder, decoding).generate(requests, Sampling(20, 1.0, frozenset({tiny.EOS})))
    assert [(len(done.ids), done.ids[-1]) for done in completions] == [(length, tiny.EOS) for length in lengths]
