import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.batching.examples import Example
from megatron_rl.batching.planning import PackingRules, SequenceLengths, plan_packs
from megatron_rl.batching.shards import has_whole_sequences, shard_pack
from rollout.types import Sample
from tests.support.harness import make_packs


@st.composite
def batches(draw):
    """Examples whose tokens and routes are all different, the rules to pack them by, and the context-parallel size."""
    tokens, examples = iter(range(1, 10**6)), []

    def fresh(count):
        return np.array([next(tokens) for _ in range(count)], np.int32)

    for group in range(draw(st.integers(1, 4))):
        prompt = fresh(draw(st.integers(1, 12)))
        for length in draw(st.lists(st.integers(1, 12), min_size=1, max_size=5)):
            response = fresh(length + 1)
            routes = np.concatenate([prompt, response[:-1]]).astype(np.uint16)[:, None, None]
            examples.append(Example(Sample(group, prompt, response, 0.0, routes=routes), length, 1.0, 0.5))
    cp, tp = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 2, 4]))
    sequence_multiple = 2 * cp if cp > 1 else 1
    rules = PackingRules(
        token_cap=draw(st.integers(1, 80)),
        share_prompts=draw(st.booleans()),
        least_saving=draw(st.sampled_from([0, 0, 0.5])),
        ranks=draw(st.integers(1, 5)),
        pack_count_multiple=draw(st.integers(1, 3)),
        sequence_multiple=sequence_multiple,
        pack_multiple=math.lcm(sequence_multiple, cp * tp),
        pair_cost=0.01,
    )
    return draw(st.permutations(examples)), rules, cp


@given(batches())
def test_each_target_appears_once_and_sees_exactly_its_own_history(batch):
    examples, rules, cp = batch
    seen = []
    for pack in (pack for rank in make_packs(examples, rules) for pack in rank):
        assert pack.routes[:, 0, 0].tolist() == pack.tokens.tolist()  # Each token's route is its own id.
        shards = [shard_pack(pack, rank, cp) for rank in range(cp)]
        gathered = np.concatenate([pack.tokens[shard.rows] for shard in shards])
        for shard in shards:
            visible = [keys[: len(keys) - later] for queries, keys in shard.spans for later in reversed(range(queries))]
            for target in shard.targets:
                history = gathered[visible[target["row"]]].tolist()
                assert pack.positions[shard.rows[target["row"]]] == len(history) - 1
                seen.append((target["index"], history, target["token"]))
    expected = [
        ([*example.sample.prompt_ids, *example.sample.response_ids[:place]], example.sample.response_ids[place])
        for example in examples
        for place in range(example.length)
    ]
    assert sorted(seen) == [(index, *entry) for index, entry in enumerate(expected)]


@given(batches())
def test_ranks_get_equal_numbers_of_packs_within_the_cap(batch):
    examples, rules, _ = batch
    ranks = make_packs(examples, rules)
    assert len(ranks) == rules.ranks
    assert len({len(packs) for packs in ranks}) == 1
    assert len(ranks[0]) % rules.pack_count_multiple == 0
    owners = np.repeat(range(len(examples)), [example.length for example in examples])
    for pack in (pack for rank in ranks for pack in rank):
        assert len(pack.tokens) > 0
        assert len(pack.tokens) % rules.pack_multiple == 0
        assert len(pack.tokens) <= rules.token_cap or len(set(owners[pack.targets["index"]])) <= 1


@given(batches())
def test_router_weights_count_a_shared_token_once_for_each_response(batch):
    examples, rules, _ = batch
    packs = [pack for rank in make_packs(examples, rules) for pack in rank]
    actual = np.bincount(np.concatenate([p.tokens for p in packs]), np.concatenate([p.router_weights for p in packs]))
    fed = np.concatenate([[*each.sample.prompt_ids, *each.sample.response_ids[: each.length - 1]] for each in examples])
    np.testing.assert_allclose(actual, np.bincount(fed) / len(fed), rtol=1e-5)


def test_a_group_that_fits_has_one_copy_of_its_prompt():
    prompt = np.arange(100, dtype=np.int32)
    examples = [Example(Sample(0, prompt, np.ones(11, np.int32), 0.0), 11) for _ in range(16)]
    [[pack]] = make_packs(examples, PackingRules(token_cap=4096))
    assert len(pack.tokens) == 100 + 16 * 10


def group_of(prompt_length, lengths, group=0):
    prompt = np.arange(prompt_length, dtype=np.int32)
    return [Example(Sample(group, prompt, np.ones(length, np.int32), 0.0), length) for length in lengths]


@pytest.mark.parametrize("cp", [2, 3, 8])
def test_context_ranks_share_one_prompt_and_have_equal_rows_and_attention(cp):
    lengths = np.random.default_rng(0).lognormal(6, 1, 16).astype(int) + 1
    rules = PackingRules(token_cap=10**5, sequence_multiple=2 * cp, pack_multiple=2 * cp)
    [[pack]] = make_packs(group_of(1001, lengths), rules)
    assert 0 <= len(pack.tokens) - (1001 + sum(lengths - 1)) < 2 * cp
    shards = [shard_pack(pack, rank, cp) for rank in range(cp)]
    assert len({len(shard.rows) for shard in shards}) == 1
    pairs = [(pack.positions[shard.rows] + 1).sum() for shard in shards]
    assert max(pairs) < 1.01 * np.mean(pairs)


@pytest.mark.parametrize(("prompt", "rows"), [(99, 2 * 1000), (101, 101 + 2 * 899 + 1)])
def test_a_prompt_is_repeated_unless_sharing_it_saves_enough(prompt, rows):
    rules = PackingRules(token_cap=10**4, least_saving=100 / 1900, sequence_multiple=4, pack_multiple=4)
    [[pack]] = make_packs(group_of(prompt, 2 * [1001 - prompt]), rules)
    assert len(pack.tokens) == rows
    assert has_whole_sequences(pack, 2) == (prompt == 99)


def test_responses_too_long_to_share_a_pack_keep_transformer_engines_layout():
    rules = PackingRules(token_cap=1000, sequence_multiple=4, pack_multiple=4)
    [packs] = make_packs([*group_of(10, [601, 702]), *group_of(7, [95], group=1)], rules)
    assert [has_whole_sequences(pack, 2) for pack in packs] == [True, True]


@pytest.mark.parametrize("share", [True, False])
def test_ranks_are_balanced_by_cost_with_attention_included(share):
    lengths = np.random.default_rng(0).lognormal(7, 1, 512).astype(int).clip(1, 20_000)
    headers = [SequenceLengths(index // 16, 200, int(length)) for index, length in enumerate(lengths)]
    plan = plan_packs(headers, PackingRules(token_cap=24_000, share_prompts=share, ranks=8, pair_cost=1e-3))

    def cost(run):
        own = [range(200, 200 + lengths[member] - 1) for member in run.members]
        return sum(1 + 1e-3 * (position + 1) for rows in [range(200), *own] for position in rows)

    loads = [sum(cost(run) for pack in rank for run in pack) for rank in plan]
    assert max(loads) < 1.02 * np.mean(loads)


def with_new_fields(example):
    """Each entry of each field is made from its token's id, which no other token has."""
    sample = example.sample
    fed = np.concatenate([sample.prompt_ids, sample.response_ids[:-1]])
    teacher = np.stack([sample.response_ids, -sample.response_ids], 1).astype(np.float16)
    sample = replace(sample, target_fields={"teacher": teacher}, input_fields={"position_class": 3 * fed})
    return replace(example, sample=sample, fields={"half": sample.response_ids / 2})


@given(batches())
def test_fields_that_the_packer_has_never_heard_of_stay_with_their_tokens(batch):
    examples, rules, cp = batch
    for pack in (pack for rank in make_packs([*map(with_new_fields, examples)], rules) for pack in rank):
        assert pack.inputs["position_class"].tolist() == (3 * pack.tokens).tolist()
        for targets in (shard_pack(pack, rank, cp).targets for rank in range(cp)):
            assert (targets["teacher"].dtype, targets["teacher"].shape) == (np.float16, (len(targets), 2))
            assert targets["teacher"].tolist() == [[token, -token] for token in targets["token"].tolist()]
            assert targets["half"].tolist() == [token / 2 for token in targets["token"].tolist()]


def test_a_target_field_skips_observations_and_one_that_some_examples_lack_is_refused():
    ids, sampled = np.arange(1, 7, dtype=np.int32), np.array([1, 1, 0, 0, 1, 1], bool)
    plain = Example(Sample(0, ids[:2], ids, 0.0, sampled=sampled), 3)
    scored = replace(plain, sample=replace(plain.sample, target_fields={"teacher": 10 * ids}))
    [[pack]] = make_packs([scored], PackingRules(token_cap=99))
    assert pack.targets["teacher"].tolist() == [10, 20, 50]
    for examples in ([plain, scored], [scored, plain]):
        with pytest.raises(AssertionError, match="different target fields"):
            make_packs(examples, PackingRules(token_cap=99))
