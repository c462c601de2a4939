"""The buffer and the rollout managers over it, on a scripted engine that finishes responses in any order."""

import sys
from collections import Counter
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.checkpoints.state import CheckpointHeader, read_parts, write_state
from megatron_rl.config import Config
from megatron_rl.experience.generated import OrderedRollouts, PartialRollouts
from megatron_rl.utils.errors import TrainingError
from rollout.buffer import RolloutBuffer
from rollout.remote_arrays import RemoteArray
from rollout.types import Completion, Sample, Sampling
from tests.support.harness import compute_advantages

LONGEST = 24


def length_of(seed):
    return int(np.clip(np.random.default_rng(seed).lognormal(1.2, 1), 1, LONGEST))


class ScriptedEngine:
    """A token's id is its position, and its log-prob and routes are the version of the weights that sampled it."""

    def __init__(self, seed):
        self.rng, self.version, self.running = np.random.default_rng(seed), 0, {}
        self.ended, self.tokens, self.most_running = [], 0, 0

    def start(self, sampling):
        assert not self.running
        return self

    def add(self, requests):
        self.running |= dict.fromkeys(requests, 0)
        self.most_running = max(self.most_running, len(self.running))

    def poll(self, unattended=False):
        assert self.running or self.ended, "the source would wait for ever"
        self._work()
        ended, self.ended = self.ended, []
        return ended

    def pause(self):
        self._work()  # On a server, some responses end while the abort is on its way.
        replies = self.ended + [self._reply(request, None) for request in list(self.running)]
        self.ended = []
        return replies

    def _work(self):
        for request in [request for request in self.running if self.rng.random() < 0.7]:
            self.running[request] += 1
            self.tokens += 1
            if len(request.so_far) + self.running[request] == length_of(request.seed):
                self.ended.append(self._reply(request, "stop"))

    def _reply(self, request, ending):
        ids = np.arange(self.running.pop(request), dtype=np.int32) + len(request.so_far)
        rows = len(request.prefix) + len(ids) - 1 - request.first_unrouted
        routes = np.full((rows, 1, 1), self.version, np.uint8)
        return request, Completion(ids, np.full(len(ids), self.version, np.float32), ending, routes)


class ScriptedGrading:
    def __init__(self, grade):
        self.prompts = lambda numbers: [np.array([7, number], np.int32) for number in numbers]
        self._grade, self.started = grade, set()

    def begin_step(self, step):
        pass

    def start(self, group):
        self.started.add(group.number)

    def finish(self, groups, step, poll_interrupts):
        assert {group.number for group in groups} <= self.started, "grading begins when a group completes"
        return [
            [
                self._grade(group.number, SimpleNamespace(ids=group.prompt_ids), *member)
                for member in zip(group.responses, group.versions, strict=True)
            ]
            for group in groups
        ]

    def problem(self, number):
        assert number in self.started

    def forget(self, number):
        self.started.discard(number)


class RepeatableBuffer(RolloutBuffer):
    """It generates ahead by a seeded amount, where a thread's would differ from run to run."""

    @contextmanager
    def unattended(self):
        self.resume()
        for _ in range(self._sampler.rng.integers(12)):
            if self.in_flight:
                self.poll()
        yield
        self.pause()


def by_parity(group, prompt, response, versions):
    ids = response.ids
    return Sample(group, prompt.ids, ids, len(ids) % 2, response.logprobs, routes=response.routes, versions=versions)


def run_steps(settings, engine_seed=0, grade=by_parity, engine_type=ScriptedEngine):
    """Yields each step's batch, mini-batches and metrics, with the pool and the engine."""
    config = Config.model_validate({"model": {"path": "none"}, "data": {"train": "none"}, **settings})
    engine = engine_type(engine_seed)
    buffer = RepeatableBuffer(engine, Sampling(LONGEST, 1.0), 0, config.rollout.group_size)
    manager = (PartialRollouts if config.rollout.mode == "partial" else OrderedRollouts)(
        buffer,
        ScriptedGrading(grade),
        config.rollout,
        config.algorithm,
        config.trainer.steps,
        config.trained_group_size,
    )
    for step in range(1, config.trainer.steps + 1):
        batch = manager.collect(step, lambda: None)
        with manager.generating_ahead():
            mini_batches = compute_advantages(batch.samples, config.algorithm)
        metrics = manager.commit(batch, mini_batches) | {
            f"prompts/{name}": n for name, n in manager.prompt_counts().items()
        }
        assert not engine.running, "weights would change under a running response"
        engine.version += 1
        yield SimpleNamespace(step=step, batch=batch, parts=mini_batches, metrics=metrics, buffer=buffer, engine=engine)


@st.composite
def runs(draw, modes=("sync", "partial", "async")):
    size, mode = draw(st.integers(2, 4)), draw(st.sampled_from(modes))
    rollout = {"mode": mode, "prompts": draw(st.integers(1, 3)), "group_size": size, "max_new_tokens": LONGEST}
    if mode != "sync":
        rollout["max_staleness"] = draw(st.integers(0, 3))
    if mode == "partial":
        rollout["pool_size"] = draw(st.integers(size, 30))
    algorithm = {"token_budget": draw(st.none() | st.integers(1, 60)), "updates_per_rollout": draw(st.integers(1, 2))}
    if draw(st.booleans()):
        algorithm |= {"filter": "tied", "max_filtered": 100}
    return {"rollout": rollout, "algorithm": algorithm, "trainer": {"steps": draw(st.integers(1, 7))}}


@given(runs(), st.integers(0, 99))
def test_each_update_is_full_and_made_of_whole_fresh_responses(settings, engine_seed):
    rollout, algorithm = settings["rollout"], settings["algorithm"]
    for made in run_steps(settings, engine_seed):
        assert len(made.parts) == algorithm["updates_per_rollout"]
        if algorithm["token_budget"]:
            assert {sum(example.length for example in part) for part in made.parts} == {algorithm["token_budget"]}
        else:
            assert sum(map(len, made.parts)) == rollout["prompts"] * rollout["group_size"]
        assert set(Counter(sample.group for sample in made.batch.samples).values()) == {rollout["group_size"]}
        for sample in made.batch.samples:
            assert sample.response_ids.tolist() == list(range(len(sample.response_ids)))
            assert sample.versions.tolist() == sample.logprobs.tolist() == sample.routes[1:, 0, 0].tolist()
            assert made.step - 1 - sample.logprobs.min() <= rollout.get("max_staleness", 0)
        lags = [made.step - 1 - v for part in made.parts for each in part for v in each.sample.logprobs[: each.length]]
        assert made.metrics["rollout/staleness"] == pytest.approx(np.mean(lags))
        assert made.metrics["rollout/staleness_max"] == max(lags)
        assert made.engine.most_running <= rollout.get("pool_size", np.inf)


@given(runs(), st.integers(0, 99))
def test_every_prompt_meets_exactly_one_fate(settings, engine_seed):
    fates, used_tokens = {}, 0
    for made in run_steps(settings, engine_seed):
        trained = [example.sample for part in made.parts for example in part]
        assert len(set(trained)) == len(trained)
        for group in made.batch.groups:
            number, tied = group[0].group, len({sample.reward for sample in group}) == 1
            assert number not in fates
            fates[number] = "trained" if set(group) & set(trained) else "over_budget"
            if tied and "filter" in settings["algorithm"]:
                assert fates[number] != "trained"
                fates[number] = "filtered"
            used_tokens += sum(len(sample.response_ids) for sample in group)
        assert not fates.keys() & made.buffer.groups.keys()
        gone = set(range(made.metrics["prompts/drawn"])) - fates.keys() - made.buffer.groups.keys()
        fates |= dict.fromkeys(gone, "retired")
        counts = Counter(fates.values()) + Counter(in_pool=len(made.buffer.groups))
        names = ("trained", "filtered", "over_budget", "retired", "in_pool")
        assert [made.metrics[f"prompts/{name}"] for name in names] == [counts[name] for name in names]
        if not counts["retired"]:  # No token was lost, or sampled twice.
            held = sum(len(response.ids) for group in made.buffer.groups.values() for response in group.responses)
            assert made.engine.tokens == used_tokens + held
    if settings["rollout"]["mode"] != "partial":
        assert counts["retired"] == counts["in_pool"] == 0


@given(runs(["async"]), st.integers(0, 99))
def test_running_ahead_takes_prompts_in_order_whatever_their_lengths(settings, engine_seed):
    def numbers(seed):
        return [[group[0].group for group in made.batch.groups] for made in run_steps(settings, seed)]

    steps = numbers(engine_seed)
    assert steps == numbers(engine_seed + 1)
    assert [number for step in steps for number in step] == list(range(sum(map(len, steps))))


@pytest.mark.parametrize("mode", ["partial", "async"])
def test_the_bound_is_used_and_responses_span_versions(mode):
    rollout = {"mode": mode, "max_staleness": 2, "prompts": 4, "group_size": 2}
    steps = list(run_steps({"rollout": rollout, "trainer": {"steps": 30}}))
    assert max(made.metrics["rollout/staleness_max"] for made in steps) == 2
    assert any(len(set(sample.versions)) > 1 for made in steps for sample in made.batch.samples)
    assert (steps[-1].metrics["prompts/retired"] > 0) == (mode == "partial")


@pytest.mark.parametrize("mode", ["sync", "partial"])
def test_a_filter_that_passes_nothing_gives_up_and_says_why(mode):
    def by_prompt(group, prompt, response, versions):
        return Sample(group, prompt.ids, response.ids, float(group % 4 == 0), versions=versions)

    settings = {"rollout": {"mode": mode, "prompts": 4}, "algorithm": {"filter": "tied", "max_filtered": 20}}
    with pytest.raises(TrainingError, match=r"dropped 8\d groups in one step: 2\d% all right, 7\d% all wrong"):
        next(run_steps(settings, grade=by_prompt))


@pytest.mark.parametrize("rollout", [{"max_new_tokens": 2048}, {"mode": "partial", "pool_size": 1024}])
def test_a_filter_that_passes_many_never_gives_up(rollout):
    algorithm = {"filter": "tied", "token_budget": 2000}
    made = next(run_steps({"rollout": rollout | {"prompts": 2, "group_size": 2}, "algorithm": algorithm}))
    assert made.metrics["prompts/filtered"] > 100


@hypothesis.settings(max_examples=40)
@given(runs(["partial"]), st.integers(0, 99))
def test_a_partial_step_takes_no_group_that_it_could_do_without(settings, engine_seed):
    for made in run_steps(settings, engine_seed):
        numbers = [group[0].group for group in made.batch.groups]
        assert numbers == sorted(numbers)
        assert made.parts[-1][-1].sample.group == numbers[-1]


class OneAtATime(ScriptedEngine):
    """Each poll ends the oldest response, as a server's replies come singly."""

    def _work(self):
        for request in list(islice(self.running, 1)):
            self.running[request] = 1 + request.seed % 7
            self.ended.append(self._reply(request, "stop"))


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize("kind", ["none", "tied"])
def test_a_partial_batch_takes_work_in_proportion_to_the_pool(kind, budget):
    def calls_for(prompts):
        calls = Counter()
        algorithm = {"filter": kind, "token_budget": budget and budget * prompts, "updates_per_rollout": 4}
        settings = {"rollout": {"mode": "partial", "prompts": prompts, "group_size": 2}, "algorithm": algorithm}
        sys.setprofile(lambda frame, *_: calls.update([frame.f_code.co_filename]))
        try:
            next(run_steps(settings, engine_type=OneAtATime))
        finally:
            sys.setprofile(None)
        return sum(count for file, count in calls.items() if file.endswith(("generated.py", "buffer.py", "filters.py")))

    assert 0 < calls_for(256) < 1.25 * 8 * calls_for(32)


def test_groups_that_complete_while_a_reward_pauses_the_buffer_are_taken(monkeypatch):
    """RLPR's reward does so when the engine shares the trainer's GPUs."""
    resume, finish, buffers = RepeatableBuffer.resume, ScriptedGrading.finish, []

    def pausing(grading, groups, *others):
        [buffer] = set(buffers)
        complete = {number for number, group in buffer.groups.items() if not group.unfinished}
        seen.update(group.number for group in groups)
        assert complete <= seen
        grading.started |= complete
        buffer.pause()
        during_pauses.extend(n for n, group in buffer.groups.items() if not group.unfinished and n not in complete)
        return finish(grading, groups, *others)

    seen, during_pauses = set(), []
    monkeypatch.setattr(RepeatableBuffer, "resume", lambda buffer: buffers.append(buffer) or resume(buffer))
    monkeypatch.setattr(ScriptedGrading, "finish", pausing)
    next(run_steps({"rollout": {"mode": "partial", "prompts": 40, "group_size": 2}, "algorithm": {"filter": "tied"}}))
    assert seen & set(during_pauses)


def test_running_ahead_keeps_the_engine_working_during_grading():
    def grade(*response):
        busy.append(made is None or made.buffer.in_flight > 0)
        return by_parity(*response)

    busy, made = [], None
    for made in islice(run_steps({"rollout": {"mode": "async", "prompts": 3}}, grade=grade), 20):  # noqa: B007
        pass
    assert len(busy) == 20 * 3 * 8
    assert all(busy)


def test_routes_held_elsewhere_join_and_are_saved_as_arrays(tmp_path):
    def piece(routes, ending=None):
        return Completion(np.ones(2, np.int32), np.zeros(2, np.float32), ending, routes)

    first, second, third = np.arange(18, dtype=np.uint8).reshape(3, 2, 1, 3)
    joined = piece(first).then(piece(RemoteArray((second.copy,)))).then(piece(RemoteArray((third.copy,)), "stop"))
    assert isinstance(joined.routes, RemoteArray)
    write_state(tmp_path, CheckpointHeader(step=0, config={}, fingerprints={}, dtype=""), {"pool": vars(joined)})
    assert read_parts(tmp_path)["pool"]["routes"].flatten().tolist() == list(range(18))
