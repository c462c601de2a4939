"""Stop strings, against a search of the whole text after each token."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.opening import open_model
from rollout.buffer import RolloutBuffer
from rollout.episode_sampler import EpisodeSampler
from rollout.remote_arrays import RemoteArray
from rollout.sglang.replies import ReplyParser, ServerLimits, request_body
from rollout.stop_strings import StopStrings
from rollout.types import Completion, Request, Sampling
from tests.support import tiny
from tests.support.harness import embedded_engine
from tests.support.references import stored_tensors

PIECES = [b"a", b"b", b"ab", b"bab", b"\xc3", b"\xa9", b"\xa9a"]
TABLE = [PIECES[token % len(PIECES)] for token in range(tiny.VOCABULARY)]
STOPS = ["aba", "é"]
SAMPLING = Sampling(30, 1.0, stop_strings=StopStrings(STOPS, TABLE))


def length_at_stop(ids, strings):
    texts = (b"".join(TABLE[token] for token in ids[:count]) for count in range(len(ids) + 1))
    return next((count for count, text in enumerate(texts) if any(each.encode() in text for each in strings)), None)


@given(st.lists(st.integers(0, 6), min_size=1), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1), st.data())
def test_a_string_is_found_wherever_tokens_and_replies_are_cut(tokens, strings, data):
    stop = StopStrings(strings, PIECES)
    ids = np.array(tokens, np.int32)
    expected = length_at_stop(tokens, strings)
    last = expected or len(ids)
    cut = data.draw(st.integers(0, last - 1))
    assert stop.tokens_to_stop(ids[:cut], ids[cut:]) == (expected and expected - cut)
    found = [end for end in range(cut + 1, last + 1) if stop.has_stopped(ids[:cut], ids[cut:end])]
    assert found == ([expected] if expected else [])


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = embedded_engine(tiny_model("llama"))
    engine.load_weights([list(stored_tensors(tiny_model("llama")).items())])
    return engine


def test_the_embedded_engine_stops_at_the_first_string(engine):
    requests = tiny.interleaved_requests()
    unstopped = engine.generate(requests, replace(SAMPLING, stop_strings=None))
    for whole, done in zip(unstopped, engine.generate(requests, SAMPLING), strict=True):
        length = length_at_stop(whole.ids, STOPS)
        assert (done.ids.tolist(), done.ending) == (whole.ids[:length].tolist(), "stop" if length else "length")


async def two_turns(episode):
    """The observation ends with the start of a stop string, which must not count."""
    while await episode.generate() == "stop":
        if len(episode.turns) == 2:
            return "stop"
        episode.observe(np.array([2], np.int32))
    return "length"


def test_turns_end_at_the_same_strings_if_the_run_resumes_after_every_token(engine):
    state = None
    while state is None or any(each["ending"] is None for each in state["groups"][0]["responses"]):
        with closing(EpisodeSampler(engine, two_turns)) as sampler:
            buffer = RolloutBuffer(sampler, replace(SAMPLING, max_new_tokens=60), 0, 8)
            if state:
                buffer.restore(state)
            else:
                buffer.admit([(0, np.array([7], np.int32))])
            buffer.poll()
            buffer.pause()
            state = buffer.state()
    for response in buffer.groups[0].responses:
        first, second = np.split(response.ids, [response.sampled.argmin()])
        assert (length_at_stop(first, STOPS), length_at_stop(second[1:], STOPS)) == (len(first), len(second) - 1)


def test_a_turn_that_was_saved_at_its_stop_string_does_not_go_on(engine):
    async def one_turn(episode):
        return await episode.generate()

    with closing(EpisodeSampler(engine, one_turn)) as sampler:
        [done] = sampler.generate([Request(np.array([7], np.int32), 0, np.array([2, 0], np.int32))], SAMPLING)
    assert (len(done.ids), done.ending) == (0, "stop")


@pytest.mark.parametrize(("so_far", "asked"), [(0, 32), (800, 100), (960, 40), (950, 50)])
def test_sglang_is_asked_for_chunks_that_it_can_continue(tiny_model, so_far, asked):
    limits = ServerLimits(
        model=open_model(tiny_model("llama")).architecture, prompt_tokens=996, total_tokens=1001, routes=False
    )
    request = Request(np.zeros(1, np.int32), 0, np.zeros(so_far, np.int32))
    parser = ReplyParser(replace(SAMPLING, max_new_tokens=1000), limits, "v").for_next_chunk(request)
    assert request_body(request, parser.sampling)["sampling_params"]["max_new_tokens"] == asked
    assert parser.sampling.stop_strings is None  # Under Ray, the parser is pickled for every request.


def test_routes_in_another_process_are_cut_with_their_tokens():
    routes = np.arange(7, dtype=np.uint8).reshape(7, 1, 1)
    reply = Completion(np.arange(5, dtype=np.int32), np.zeros(5, np.float32), None, RemoteArray((routes.copy,)))
    assert np.asarray(pickle.loads(pickle.dumps(reply.stopped_after(2).routes))).ravel().tolist() == [0, 1, 2, 3]
