"""Packs of random branching episodes, against sequences that are found token by token."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest

from megatron_rl.batching.examples import Example
from megatron_rl.batching.planning import PackingRules
from megatron_rl.batching.rank_batches import sequences_of, split_over_ranks, trained_sequences
from megatron_rl.batching.shards import shard_pack
from megatron_rl.runtime.flops import Costs
from rollout.remote_arrays import RemoteArray
from tests.support.harness import make_packs
from tests.support.trees import episode, random_episode, routes_along, sampled_places, sequences_in

SEEDS = range(150)


def random_examples(rng):
    """No two places have the same token or route, except in equal prompts. Some examples are cut."""
    numbers, examples = count(1), []

    def fresh(size):
        return np.fromiter(numbers, np.int32, size)

    for group in range(rng.integers(1, 4)):
        prompts = [fresh(rng.integers(1, 7)) for _ in range(2)]
        for _ in range(rng.integers(1, 5)):
            sample = random_episode(rng, group, prompts[rng.integers(2)].copy())
            routes = fresh(len(sample.prompt_ids) + len(sample.response_ids) - 1)[:, None, None]
            routes = RemoteArray((partial(np.copy, routes),)) if rng.random() < 0.5 else routes
            sample = replace(sample, response_ids=fresh(len(sample.response_ids)), routes=routes)
            length = sample.size if rng.random() < 0.5 else int(rng.integers(1, sample.size + 1))
            examples.append(Example(sample, length, advantage=rng.random(sample.size, np.float32)))
    return [examples[number] for number in rng.permutation(len(examples))]


def random_rules(rng):
    cp = int(rng.choice([1, 1, 1, 2]))
    sequence_multiple = 2 * cp if cp > 1 else 1
    rules = PackingRules(
        token_cap=int(rng.integers(1, 90)),
        share_prompts=rng.random() < 0.8,
        ranks=int(rng.choice([1, 1, 2, 5])),
        sequence_multiple=sequence_multiple,
        pack_multiple=math.lcm(sequence_multiple, cp * int(rng.integers(1, 3))),
        pair_cost=0.01,
    )
    return rules, cp


def ids_of(sample):
    return np.append(sample.prompt_ids, sample.response_ids)


def expected_targets(examples):
    """By index: its example, token, advantage, history and routes, and the indices that its sequence trains."""
    expected, peers = {}, [example.sample for example in examples]
    for number, example in enumerate(examples):
        ids, first = ids_of(example.sample), len(expected)
        order = sampled_places(example.sample).index
        for path, trained in sequences_in(example.sample, example.length):
            routes = routes_along(path, example.sample, peers).flatten().tolist()
            for place in trained:
                before = path.index(place)
                own = (number, ids[place], example.advantage[order(place)], ids[path[:before]].tolist())
                expected[first + order(place)] = (*own, routes[:before], {first + order(each) for each in trained})
    return expected


def actual_targets(pack, cp):
    shards = [shard_pack(pack, rank, cp) for rank in range(cp)]
    gathered = np.concatenate([shard.rows for shard in shards])
    for shard in shards:
        visible = [keys[: len(keys) - later] for queries, keys in shard.spans for later in reversed(range(queries))]
        for target in shard.targets:
            rows = gathered[visible[target["row"]]]
            assert pack.positions[rows].tolist() == list(range(len(rows)))
            own = (target["example"], target["token"], target["advantage"], pack.tokens[rows].tolist())
            together = set(pack.targets["index"][pack.targets["response"] == target["response"]].tolist())
            yield int(target["index"]), (*own, pack.routes[rows].flatten().tolist(), together)


def fed_sequences(examples):
    return [
        ids_of(example.sample)[path[:-1]].tolist()
        for example in examples
        for path, _ in sequences_in(example.sample, example.length)
    ]


def test_each_token_is_trained_once_on_its_own_history_in_any_layout():
    for rng in map(np.random.default_rng, SEEDS):
        examples, (rules, cp) = random_examples(rng), random_rules(rng)
        packs = [pack for rank in make_packs(examples, rules) for pack in rank]
        actual = [target for pack in packs for target in actual_targets(pack, cp)]
        assert len(actual) == sum(example.length for example in examples)
        assert dict(actual) == expected_targets(examples)
        for pack in packs:
            assert len(pack.tokens) % rules.pack_multiple == 0
            assert len(pack.tokens) <= rules.token_cap or len(set(pack.targets["response"])) <= 1
        # A token weighs as much as the sequences that feed it, and one that nothing depends on is absent.
        fed = np.concatenate(fed_sequences(examples))
        tokens, weights = map(np.concatenate, zip(*((pack.tokens, pack.router_weights) for pack in packs), strict=True))
        np.testing.assert_allclose(np.bincount(tokens, weights), np.bincount(fed) / len(fed), rtol=1e-5)


@pytest.mark.parametrize("share", [True, False])
def test_a_pack_computes_each_prefix_once_and_the_flops_count_that(share):
    costs = Costs(0, 0, per_token=10**6, per_pair_by_window={math.inf: 1, 3: 10**3}, per_target=0)
    for rng in map(np.random.default_rng, SEEDS):
        examples = random_examples(rng)
        [[pack]] = make_packs(examples, PackingRules(token_cap=10**4, share_prompts=share))
        rows = [pair for sequence in fed_sequences(examples) for pair in enumerate(sequence)]
        rows = set(rows) if share else rows
        assert Counter(zip(pack.positions.tolist(), pack.tokens.tolist(), strict=True)) == Counter(rows)
        flops = sum(10**6 + position + 1 + 10**3 * min(position + 1, 3) for position, _ in rows)
        assert costs.forward(sequences_of(examples)[0], share) == flops


@pytest.mark.parametrize("least_saving", [0, 0.5, 100])
def test_the_trained_sequences_have_the_flops_of_the_packs_whatever_those_share(least_saving):
    costs = Costs(0, 0, per_token=10**6, per_pair_by_window={math.inf: 1}, per_target=0)
    for rng in map(np.random.default_rng, SEEDS):
        examples = random_examples(rng)
        rules = PackingRules(token_cap=int(rng.integers(1, 90)), ranks=2, least_saving=least_saving)
        packs = [pack for own in make_packs(examples, rules) for pack in own]
        positions = np.concatenate([pack.positions[pack.router_weights > 0] for pack in packs])  # Without padding.
        on_two_tensor_ranks = 2 * split_over_ranks(examples, rules)
        flops = costs.forward(trained_sequences(examples, on_two_tensor_ranks), share_prompts=True)
        assert flops == 10**6 * len(positions) + (positions + 1).sum()


def test_a_large_episode_spreads_over_the_ranks():
    turns = [(9, 0, 50) for _ in range(8)]
    sample = episode(np.random.default_rng(0), 0, np.ones(10, np.int32), turns)
    ranks = make_packs([Example(sample, sample.size)], PackingRules(token_cap=10**4, ranks=4))
    assert [sum(len(pack.targets) for pack in packs) for packs in ranks] == [100] * 4
