"""Updates on one rank against plain autograd. SGD steps are compared, since Adam hides errors of scale."""

from dataclasses import replace
from fnmatch import fnmatch

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.harness import (
    EVERY_LOSS,
    ROUTER_LOSSES,
    assert_same_weights,
    compute_advantages,
    configure,
    snapshot,
    start_policy,
)
from tests.support.reference_trainer import ReferenceTrainer
from tests.support.references import load_reference, response_logprobs

ALGORITHMS = {"grpo": {}, "c3po": {"algorithm.name": "c3po", "algorithm.token_budget": 53}}


def check_two_updates(folder, settings, scratch, frozen=()):
    """In the first update the KL term and the balance loss have no gradient yet. In the second they do."""
    dense = "num_experts_per_tok" not in (folder / "config.json").read_text()
    config = configure(folder, EVERY_LOSS | ({} if dense else ROUTER_LOSSES) | settings)
    policy, reference = start_policy(config), ReferenceTrainer(folder, config)
    for name, weight in reference.model.weights.items():
        weight.requires_grad_(not any(fnmatch(name, pattern) for pattern in frozen))
    for step in range(2):
        samples = tiny.random_samples(seed=step)
        metrics = policy.train(compute_advantages(samples, config.algorithm)).metrics
        assert metrics["train/grad_norm"] == pytest.approx(reference.step(samples), rel=1e-5)
        policy.export(scratch / str(step))
        assert_same_weights(load_reference(scratch / str(step)).weights, reference.model.weights, 2e-6)
    return metrics


@pytest.mark.parametrize("cap", [1, 30, 4096])
@pytest.mark.parametrize("share", [True, False], ids=["shared", "unshared"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.long
def test_update_is_the_same_for_any_packing(tiny_model, tmp_path, family, algorithm, share, cap):
    packing = {"trainer.micro_batch_tokens": cap, "trainer.share_prompts": share, "trainer.head_chunk_tokens": 7}
    metrics = check_two_updates(tiny_model(family), ALGORITHMS[algorithm] | packing, tmp_path)
    assert metrics["train/grad_norm"] > EVERY_LOSS["optimizer.clip_grad"]
    generated = sum(len(sample.response_ids) for sample in tiny.random_samples(seed=1))
    assert metrics["train/tokens"] == (53 if algorithm == "c3po" else generated)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_update_of_each_family(tiny_model, tmp_path, family):
    check_two_updates(tiny_model(family), ALGORITHMS["c3po"], tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.clip_grad": None, "optimizer.lr": 0.05},
        {"algorithm.kl_coef": 0, "algorithm.entropy_coef": 0, "router.balance_coef": 0, "router.z_coef": 0},
        {"algorithm.name": "c3po", "algorithm.token_budget": 500},
        {"algorithm.token_budget": 40},
        {"optimizer.warmup_updates": 3},
        {"trainer.recompute": True, "trainer.micro_batch_tokens": 30},
        {"model.megatron": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}},
        {
            "optimizer.name": "adamw",
            "optimizer.lr": 0.01,
            "optimizer.eps": 0.01,
            "optimizer.weight_decay": 0.1,
            "optimizer.betas": [0.5, 0.7],
        },
    ],
    ids=["unclipped", "bare", "shortfall", "grpo-budget", "warm-up", "recompute", "selective-recompute", "adamw"],
)
def test_update_with_other_settings(tiny_model, tmp_path, settings):
    check_two_updates(tiny_model("qwen3_moe"), settings, tmp_path)


@pytest.mark.parametrize("recompute", [False, True])
def test_frozen_tensors_stay_and_the_rest_still_learns(tiny_model, tmp_path, recompute):
    patterns = ["*embed_tokens*", "lm_head.weight", "model.layers.0.mlp.experts.*"]
    settings = {"model.freeze": patterns, "router.freeze": True, "trainer.recompute": recompute}
    check_two_updates(tiny_model("qwen3_moe"), settings, tmp_path, frozen=[*patterns, "*mlp.gate.weight"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_gradient_leaves_no_trace(tiny_model, dtype, poison):
    config = configure(tiny_model("qwen3_moe"), {"model.dtype": dtype, "optimizer.lr": 0.01} | ROUTER_LOSSES)
    examples = compute_advantages(tiny.random_samples(), config.algorithm)
    undisturbed = start_policy(config)
    undisturbed.train(examples)
    expected = snapshot(undisturbed)

    policy = start_policy(config)
    before = snapshot(policy)
    assert policy.train([[replace(examples[0][0], advantage=poison), *examples[0][1:5]]]).metrics["train/skipped"] == 1
    assert_same_weights(snapshot(policy), before)
    assert policy.train(examples).metrics["train/skipped"] == 0
    # GPU kernels add in no fixed order, and Adam magnifies the rounding of a gradient near zero.
    differing = sum((~torch.isclose(each, expected[name], atol=1e-4)).sum() for name, each in snapshot(policy).items())
    assert differing <= (200 if torch.cuda.is_available() else 0)


def test_bf16_steps_too_small_for_bf16_add_up_in_the_master_weights(tiny_model):
    config = configure(tiny_model("llama"), {"model.dtype": "bfloat16", "optimizer.lr": 3e-4})
    policy, examples = start_policy(config), compute_advantages(tiny.random_samples(), config.algorithm)
    start = snapshot(policy)["model.norm.weight"]
    coarse = start > 1  # Above 1 bf16 moves in steps of 0.0078, and Adam moves by about its rate.
    policy.train(examples)
    assert torch.equal(snapshot(policy)["model.norm.weight"][coarse], start[coarse])
    for _ in range(24):
        policy.train(examples)
    assert (snapshot(policy)["model.norm.weight"][coarse] != start[coarse]).float().mean() > 0.5


def test_mismatch_is_the_mean_of_rho_minus_one_minus_log_rho(tiny_model):
    folder, samples = tiny_model("llama"), tiny.random_samples()
    reference, config = load_reference(folder), configure(folder)
    known = [
        replace(sample, logprobs=response_logprobs(reference, sample.prompt_ids, sample.response_ids) - 0.5)
        for sample in samples[:4]
    ]
    metrics = start_policy(config).train(compute_advantages(known + samples[4:], config.algorithm)).metrics
    assert metrics["mismatch/kl"] == pytest.approx(np.exp(0.5) - 1 - 0.5, rel=1e-4)
    assert metrics["mismatch/max"] == pytest.approx(0.5, abs=1e-4)


def test_effective_sample_size_and_extreme_ratios(tiny_model):
    folder, [sample, *_] = tiny_model("llama"), tiny.random_samples()
    ids, rho = sample.response_ids[:1].repeat(5), np.array([1, 1.9, 3, 0.4, 0.6])
    logprobs = response_logprobs(load_reference(folder), sample.prompt_ids, ids) - np.log(rho)
    config = configure(folder)
    metrics, *_ = start_policy(config).train(
        compute_advantages([replace(sample, response_ids=ids, logprobs=logprobs)], config.algorithm)
    )
    assert metrics["mismatch/ess"] == pytest.approx(rho.mean() ** 2 / (rho**2).mean(), rel=1e-4)
    assert metrics["mismatch/extreme_share"] == 0.4
