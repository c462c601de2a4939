"""Several updates a rollout, mismatch corrections, route replay and router health, against the written-out step."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moe.errors import EngineError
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
from tests.support.references import load_reference, response_distributions, routes_of

SEVERAL = {"algorithm.updates_per_rollout": 4, "algorithm.epochs": 2, "trainer.micro_batch_tokens": 40}
C3PO = {"algorithm.name": "c3po", "algorithm.token_budget": 21}
GSPO = {"algorithm.name": "gspo"}
R2, R3, RSPO = {"router.replay": "trainer"}, {"router.replay": "rollout"}, {"router.shift_weighting": True}


def rollout_of(reference, seed):
    """Samples as an engine with other numerics gives them: the log-probs are off, and so are some routes."""
    rng, samples = np.random.default_rng(seed), []
    for sample in tiny.random_samples(seed):
        with torch.no_grad():
            logprobs, _, routing = response_distributions(reference.model, sample.prompt_ids, sample.response_ids, 0.7)
        routes = routes_of(routing).astype(np.uint8)
        flipped = rng.random(routes.shape[:2]) < 0.4
        routes[flipped] = (routes[flipped] + 1) % routing[0].logits.shape[1]
        logprobs = logprobs.numpy() + rng.normal(0, 0.8, len(logprobs)).astype(np.float32)
        samples.append(replace(sample, logprobs=logprobs, routes=routes[..., ::-1]))
    return samples


def two_steps(folder, settings):
    config = configure(folder, EVERY_LOSS | ROUTER_LOSSES | {"optimizer.lr": 0.3} | SEVERAL | settings)
    policy, reference = start_policy(config), ReferenceTrainer(folder, config)
    for seed in range(2):
        samples = rollout_of(reference, seed)
        metrics, routers, *_ = policy.train(compute_advantages(samples, config.algorithm))
        assert metrics["train/grad_norm"] == pytest.approx(reference.step(samples), rel=1e-4)
        assert_same_weights(snapshot(policy), reference.model.weights, 5e-6)
        counts = reference.counts
        assert metrics["train/tokens"] == counts["tokens"]
        assert metrics["train/clip_share"] == counts["clipped"] / counts["tokens"] > 0
        assert metrics["train/masked_share"] == counts["masked"] / counts["tokens"]
    return metrics, routers, reference


CASES = {
    "mini-batches": {"algorithm.updates_per_rollout": 3, "algorithm.epochs": 1, "algorithm.clip_low": 0.02},
    "epochs-with-clips": {"algorithm.epochs": 4, "algorithm.clip_low": 0.1, "algorithm.clip_high": 0.28},
    "c3po": C3PO,
    "decoupled": C3PO | {"rollout.mode": "async"},
    "tis": {"algorithm.correction": "tis"},
    "tis-capped-lower": {"algorithm.correction": "tis", "algorithm.correction_high": 1.2},
    "gspo": GSPO,
    "gspo-wide-rspo": GSPO | RSPO | {"algorithm.clip_low": 0.05, "algorithm.clip_high": 0.05},
    "r2": R2,
    "r3": R3,
    "r3-unshared-recompute": R3 | C3PO | {"trainer.share_prompts": False, "trainer.recompute": True},
}
MASKS = {
    "icepop": C3PO | {"rollout.mode": "partial"},
    "sequence": {"algorithm": {"correction": "sequence_mask", "correction_low": 0.8, "correction_high": 1.3}},
    "off-policy": {"algorithm.off_policy_mask": 0.05},
}


@pytest.mark.parametrize("name", CASES | MASKS)
@pytest.mark.long
def test_a_step_follows_the_formulas(tiny_model, name):
    metrics, *_ = two_steps(tiny_model("ling_lite"), (CASES | MASKS)[name])
    assert (0 < metrics["train/masked_share"] < 0.9) == (name in MASKS)
    if "algorithm.token_budget" in (CASES | MASKS)[name]:
        assert metrics["train/tokens"] == 4 * 21


@pytest.mark.parametrize(
    "settings", [R2 | RSPO, R3 | RSPO | {"router.shift_floor": 0.99}, RSPO], ids=["r2", "r3", "free"]
)
@pytest.mark.long
def test_router_shift_weighting_with_sigmoid_scores_and_a_dense_layer(tiny_model, settings):
    metrics, *_ = two_steps(tiny_model("ling_2"), settings)
    assert settings.get("router.shift_floor", 0.8) < metrics["router/shift_weight"] < 0.999


def test_replay_with_gates_that_are_not_renormalised(tiny_model):
    two_steps(tiny_model("ling_lite", norm_topk_prob=False), R3)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe", "gpt_oss"])
@pytest.mark.long
def test_the_engines_routes_are_replayed_as_in_transformers(tiny_model, tmp_path, family):
    config = configure(tiny_model(family), EVERY_LOSS | ROUTER_LOSSES | R3)
    policy, reference = start_policy(config), ReferenceTrainer(tiny_model(family), config)
    samples = rollout_of(reference, 0)
    metrics, *_ = policy.train(compute_advantages(samples, config.algorithm))
    assert metrics["train/grad_norm"] == pytest.approx(reference.step(samples), rel=1e-5)
    policy.export(tmp_path / "hf")
    assert_same_weights(load_reference(tmp_path / "hf").weights, reference.model.weights, 2e-6)


def test_the_expert_bias_moves_against_the_load_when_asked(tiny_model):
    *_, reference = two_steps(tiny_model("ling_2"), {"router.bias_update_rate": 0.01})
    name = "model.layers.2.mlp.gate.expert_bias"
    assert (reference.model.weights[name] - reference.start.weights[name]).abs().max() > 0.03


def test_a_replayed_router_learns_from_the_policy_gradient_alone(tiny_model):
    config = configure(tiny_model("ling_2", **tiny.CODED_EXPERTS), R3 | {"optimizer": {"name": "sgd", "lr": 1}})
    policy, name = start_policy(config), "model.layers.2.mlp.gate.weight"
    before = snapshot(policy)[name]
    policy.train(compute_advantages(tiny.with_coded_routes(tiny.random_samples(), 2), config.algorithm))
    moved = (snapshot(policy)[name] != before).any(1)
    assert moved[40:].tolist() == [False, True] + [False] * 6  # The second MoE layer's own expert.


def test_samples_without_routes_stop_a_replaying_run(tiny_model):
    config = configure(tiny_model("ling_2"), R3)
    with pytest.raises(EngineError, match="replay=rollout needs routes"):
        start_policy(config).train(compute_advantages(tiny.random_samples(), config.algorithm))


@pytest.mark.parametrize("settings", [{}, R3 | {"trainer.recompute": True}], ids=["free", "replaying"])
@pytest.mark.long
def test_router_health_counts_every_fed_token_once(tiny_model, settings):
    folder = tiny_model("ling_lite", num_experts=96, first_k_dense_replace=1)
    config = configure(folder, EVERY_LOSS | settings | {"algorithm.updates_per_rollout": 2, "algorithm.epochs": 2})
    policy, reference = start_policy(config), ReferenceTrainer(folder, config)
    for seed in range(2):
        samples = rollout_of(reference, seed)
        before = {name: weight.detach().clone() for name, weight in reference.model.weights.items()}
        metrics, figures, *_ = policy.train(compute_advantages(samples, config.algorithm))
        reference.step(samples)
    [responses] = reference.mini_batches
    assert figures["layer"].tolist() == [1, 2]
    for slot, name in enumerate(f"model.layers.{layer}.mlp.gate.weight" for layer in (1, 2)):
        _, scores, chosen, own, inputs = map(
            torch.cat, zip(*(each.old_routing[slot] for each in responses), strict=True)
        )
        engine = np.concatenate([each.engine_routes[:, slot] for each in responses])
        start, now = reference.start.weights[name].detach(), before[name]

        def share_alike(choices, own=own):
            return np.mean(
                [set(ours) == set(theirs) for ours, theirs in zip(own.tolist(), choices.tolist(), strict=True)]
            )

        counts = np.bincount(chosen.flatten(), minlength=96)
        expected = {
            "load": counts / counts.sum(),
            "imbalance": counts.max() / counts.mean(),
            "dead_experts": (counts == 0).sum(),
            "entropy": -(scores * scores.log()).sum(1).mean(),
            "agreement": share_alike(engine),
            "drift": 1 - share_alike((inputs @ start.T).topk(3).indices),
            "weight_drift": (now - start).norm() / start.norm(),
        }
        assert 0 < expected["agreement"] < 1
        assert expected["dead_experts"] > 0 < expected["drift"]
        for figure, value in expected.items():
            np.testing.assert_allclose(figures[figure][slot], value, rtol=1e-3, err_msg=figure)
    assert metrics["router/agreement"] == pytest.approx(sum(figures["agreement"]) / 2)
    assert metrics["router/agreement_min"] == min(figures["agreement"])
    assert metrics["router/imbalance_max"] == max(figures["imbalance"])
    assert metrics["router/dead_experts"] == sum(figures["dead_experts"])
