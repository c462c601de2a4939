import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.algorithms.budget import missing_tokens, split_by_budget
from megatron_rl.algorithms.objectives import clipped_policy_loss, k3_divergence
from megatron_rl.config.algorithm import AlgorithmConfig, Method
from rollout.types import Sample
from tests.support.harness import compute_advantages


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(-5, 5)), min_size=1))
def test_advantages_follow_the_formula_in_any_order(rows):
    expected = []
    for group, reward in rows:
        peers = [other for other_group, other in rows if other_group == group]
        std = statistics.stdev(peers) if len(peers) > 1 else 0
        expected.append((reward - statistics.mean(peers)) / (std + 1e-6) if std >= 1e-6 else 0)
    groups, rewards = zip(*rows, strict=True)
    np.testing.assert_allclose(group_advantages(rewards, groups), expected, atol=1e-8)


@given(st.floats(-1e9, 1e9), st.integers(1, 30))
def test_ties_give_exactly_zero(reward, size):
    assert not group_advantages([reward] * size, [7] * size).any()


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 200), st.integers(1, 5))
def test_each_update_gets_exactly_the_budget_from_the_next_responses(lengths, budget, updates):
    owners, expected = [index for index, length in enumerate(lengths) for _ in range(length)], []
    while owners and len(expected) < updates:
        taken = owners[:budget]
        expected.append([taken.count(index) for index in sorted(set(taken))])
        owners = [index for index in owners if index > taken[-1]]
    assert [part.tolist() for part in split_by_budget(lengths, budget, updates)] == expected
    assert missing_tokens(lengths, budget, updates) == budget * updates - sum(map(sum, expected))


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 6))
def test_without_a_budget_mini_batches_are_even_and_each_weighs_one(lengths, updates):
    samples = [
        Sample(index // 3, np.ones(1, np.int32), np.ones(size, np.int32), 0) for index, size in enumerate(lengths)
    ]
    mini_batches = compute_advantages(samples, AlgorithmConfig(updates_per_rollout=2 * updates, epochs=2))
    assert [example.sample for part in mini_batches for example in part] == samples
    assert len(mini_batches) == min(updates, len(samples))
    assert np.ptp([len(part) for part in mini_batches]) <= 1
    for part in mini_batches:
        assert [example.weight * example.length for example in part] == pytest.approx([1 / len(part)] * len(part))


def test_a_cut_response_keeps_the_advantage_that_its_whole_group_gave_it():
    samples = [Sample(0, np.ones(2, np.int32), np.ones(4, np.int32), reward) for reward in (0.0, 0.0, 3.0)]
    [examples] = compute_advantages(samples, AlgorithmConfig(name="c3po", token_budget=5))
    assert [(example.length, example.weight) for example in examples] == [(4, 0.2), (1, 0.2)]
    assert examples[1].advantage == pytest.approx(-1 / math.sqrt(3), rel=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_clipping_stops_only_moves_that_have_already_paid(ratio, advantage, loss, gradient):
    logprob = torch.tensor(math.log(ratio) - 3, requires_grad=True)
    value, clipped = clipped_policy_loss(logprob + 3, torch.tensor(float(advantage)), Method(), None)
    value.backward()
    assert clipped == (gradient == 0)
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)


def test_k3_averages_to_the_true_divergence():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    torch.testing.assert_close((p * k3_divergence(p.log(), q.log())).sum(), (p * (p / q).log()).sum())
