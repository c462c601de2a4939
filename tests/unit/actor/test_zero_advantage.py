"""Responses with zero advantage are not computed, and the update is that of plain autograd over all of them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron_rl.batching.examples import Passes
from tests.support import tiny
from tests.support.harness import assert_same_weights, configure, start_policy
from tests.support.reference_trainer import ReferenceTrainer
from tests.support.references import load_reference, response_distributions

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1}
ADAMW = {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 0.01}


def with_ties(tied_groups, seed=0):
    samples = tiny.random_samples(seed, groups=4)
    return [replace(each, reward=1.0, domain="easy") if each.group in tied_groups else each for each in samples]


def train(policy, samples):
    return policy.train(policy.compute_advantages(samples).mini_batches).metrics


def tokens_of(samples):
    return sum(sample.size for sample in samples)


@pytest.mark.parametrize(
    "settings",
    [
        SGD,
        SGD | {"trainer.metrics_share": 0.7, "trainer.recompute": True, "trainer.micro_batch_tokens": 30},
        SGD | {"algorithm.name": "c3po", "algorithm.token_budget": 70},
        SGD | {"algorithm.name": "gspo", "algorithm.updates_per_rollout": 2, "algorithm.epochs": 2},
        SGD | {"router.replay": "trainer", "algorithm.updates_per_rollout": 2},
        ADAMW,
    ],
    ids=["grpo", "some-only-forward", "c3po", "gspo", "r2", "adamw"],
)
def test_the_update_is_that_over_all_responses(tiny_model, tmp_path, settings):
    """In the second step all groups tie, and Adam's momentum must still move the weights."""
    folder = tiny_model("qwen3_moe")
    config = configure(folder, settings)
    policy = start_policy(config)
    reference = ReferenceTrainer(folder, config)
    for step, tied_groups in enumerate([{0, 1, 3}, {0, 1, 2, 3}, {2}]):
        samples = with_ties(tied_groups, step)
        metrics = train(policy, samples)
        assert metrics["train/grad_norm"] == pytest.approx(reference.step(samples), rel=1e-4)
        assert 0 < metrics["train/computed_tokens"] < metrics["train/tokens"] or step == 2
        policy.export(tmp_path / str(step))
        assert_same_weights(load_reference(tmp_path / str(step)).weights, reference.model.weights, 2e-6)


def test_metrics_count_all_tokens_and_average_over_the_computed_ones(tiny_model):
    folder = tiny_model("llama")
    samples = with_ties({0, 1, 3})
    metrics = train(start_policy(configure(folder)), samples)
    untied = samples[8:12]
    assert (metrics["train/tokens"], metrics["train/computed_tokens"]) == (tokens_of(samples), tokens_of(untied))
    assert metrics["domain/easy/tokens"] == tokens_of(samples) - tokens_of(untied)
    model = load_reference(folder)
    entropies = [response_distributions(model, each.prompt_ids, each.response_ids)[1] for each in untied]
    assert metrics["train/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)


def test_with_a_share_of_one_the_metrics_are_those_of_full_passes(tiny_model):
    settings = SGD | {"trainer.metrics_share": 1, "algorithm.updates_per_rollout": 2, "router.shift_weighting": True}
    config = configure(tiny_model("qwen3_moe"), settings)
    samples = with_ties({0, 3})
    policy = start_policy(config)
    mini_batches = policy.compute_advantages(samples).mini_batches
    assert [each.passes for each in mini_batches[0]] == [Passes.FORWARD] * 4 + [Passes.BOTH] * 4
    spared = policy.train(mini_batches).metrics
    in_full = [[replace(each, passes=Passes.BOTH) for each in examples] for examples in mini_batches]
    assert spared == pytest.approx(start_policy(config).train(in_full).metrics, rel=1e-4, abs=1e-6)


def test_a_step_of_ties_makes_no_backward_pass_and_measures_an_eighth(tiny_model):
    samples = with_ties({0, 1, 2, 3})
    policy = start_policy(configure(tiny_model("qwen3_moe")))
    with mock.patch("megatron.core.pipeline_parallel.schedules.backward_step") as backward:
        metrics = train(policy, samples)
        assert not backward.called
        train(policy, with_ties({0}))
        assert backward.called
    assert 0 <= metrics["train/computed_tokens"] - tokens_of(samples) / 8 < max(each.size for each in samples)
    assert metrics["train/entropy"] > 0 and metrics["router/imbalance"] > 1


@pytest.mark.parametrize(
    "term",
    [
        {"algorithm.entropy_coef": 0.1},
        {"algorithm.kl_coef": 0.5},
        {"router.balance_coef": 0.1},
        {"router.z_coef": 0.1},
    ],
    ids=lambda term: next(iter(term)),
)
def test_another_term_of_the_loss_still_reaches_tied_groups(tiny_model, tmp_path, term):
    folder = tiny_model("qwen3_moe")
    config = configure(folder, SGD | term)
    policy = start_policy(config)
    reference = ReferenceTrainer(folder, config)
    for step in range(2):
        train(policy, with_ties({0, 3}, step))
        reference.step(with_ties({0, 3}, step))
    policy.export(tmp_path / "model")
    assert_same_weights(load_reference(tmp_path / "model").weights, reference.model.weights, 2e-6)


def test_the_expert_bias_follows_the_load_of_tied_groups_too(tiny_model, tmp_path):
    folder = tiny_model("ling_2")
    config = configure(folder, SGD | {"router.bias_update_rate": 0.01})
    policy = start_policy(config)
    reference = ReferenceTrainer(folder, config)
    train(policy, with_ties({0, 1, 3}))
    reference.step(with_ties({0, 1, 3}))
    policy.export(tmp_path / "model")
    assert_same_weights(load_reference(tmp_path / "model").weights, reference.model.weights, 2e-6)


def test_cispos_clip_share_does_not_depend_on_which_tied_responses_are_computed(tiny_model):
    """CISPO bounds every token's weight, but only a token with an advantage has a gradient for that to act on."""
    settings = SGD | {"algorithm.name": "cispo", "algorithm.epochs": 2, "algorithm.updates_per_rollout": 2}
    settings["algorithm.clip_high"] = 0.01

    def clip_share(metrics_share):
        config = configure(tiny_model("llama"), settings | {"trainer.metrics_share": metrics_share})
        return train(start_policy(config), with_ties({0, 1, 3}))["train/clip_share"]

    assert clip_share(0.01) == clip_share(1) > 0
