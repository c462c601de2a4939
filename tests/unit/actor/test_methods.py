"""Each preset against a slow transcription of its formulas, off-policy, on real actors and with plain autograd."""

import math
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_rl.algorithms.advantages import estimate_advantages
from megatron_rl.config.algorithm import AlgorithmConfig
from tests.support import tiny
from tests.support.harness import assert_same_weights, configure, snapshot, start_policy

LONGEST, RATE, CRITIC_RATE, EPOCHS = 20, 0.15, 0.03, 3


def whiten(rows):
    flat = [value for row in rows for value in row]
    return [
        [(value - statistics.fmean(flat)) / math.sqrt(statistics.variance(flat) + 1e-8) for value in row]
        for row in rows
    ]


def kl(kind, d):
    return {"k1": d, "k2": d**2 / 2, "k3": (-d).exp() + d - 1}[kind]


class Literal:
    """The keyword arguments spell a method out. Only `settings` is shared with the product."""

    def __init__(self, folder, advantage, objective="ppo", mean="response", clip=(0.2, 0.2), **more):
        self.model, self.start, self.critic = (
            transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(3)
        )
        self.critic.lm_head = torch.nn.Linear(48, 1, bias=False)
        torch.nn.init.zeros_(self.critic.lm_head.weight)
        self.advantage, self.objective, self.mean, self.clip, self.more = advantage, objective, mean, clip, more
        self.implicit, self.clipped, self.value_clipped, self.capped = [], 0, 0, 0

    def outputs(self, model, sample):
        ids = torch.tensor([*sample.prompt_ids, *sample.response_ids])
        logits = model(ids[None]).logits[0, len(sample.prompt_ids) - 1 : -1]
        own = (
            logits[:, 0] if model is self.critic else logits.log_softmax(-1).gather(1, ids[-len(logits) :, None])[:, 0]
        )
        return own if sample.sampled is None else own[sample.sampled]

    def advantages(self, samples, old, reference, values):
        rewards, gamma, lam = [], self.more.get("gamma", 1), self.more.get("lam", 1)
        for sample, own, other in zip(samples, old, reference, strict=True):
            row = [0.0] * len(own) if sample.token_rewards is None else sample.token_rewards.tolist()
            row[-1] += sample.reward - sum(row)
            cost = 0.3 * kl(self.more["reward_kl"], own - other) if "reward_kl" in self.more else 0 * own
            rewards.append([r - c for r, c in zip(row, cost.tolist(), strict=True)])
        rows = []
        for n, (sample, row, v) in enumerate(zip(samples, rewards, values, strict=True)):
            group = [m for m, other in enumerate(samples) if other.group == sample.group]
            totals, steps, v = [sum(rewards[m]) for m in group], range(len(row)), [*v.tolist(), 0]
            gap = sum(row) - statistics.fmean(totals)
            deltas = [row[t] + gamma * v[t + 1] - v[t] for t in steps]
            rows.append(
                {
                    "grpo": [gap / (statistics.stdev(totals) + 1e-6)] * len(row),
                    "centred": [gap] * len(row),
                    "baseline": [gap] * len(row),
                    "rloo": [sum(row) - statistics.fmean(sum(rewards[m]) for m in group if m != n)] * len(row),
                    "reinforce": [sum(gamma ** (u - t) * row[u] for u in steps[t:]) for t in steps],
                    "gae": [sum((gamma * lam) ** (u - t) * deltas[u] for u in steps[t:]) for t in steps],
                }[self.advantage]
            )
        returns = [torch.tensor(row) + v for row, v in zip(rows, values, strict=True)]
        return [
            *map(torch.tensor, whiten(rows) if self.advantage in ("baseline", "reinforce", "gae") else rows)
        ], returns

    def policy_terms(self, new, old, a):
        ratio, (low, high) = (new - old).exp(), self.clip
        if self.objective == "opmd":
            return (a - 0.1 * (new - old).sum()) ** 2
        if self.objective == "gspo":
            ratio = (new - old).mean().exp().expand_as(new)
        bounded = ratio.clamp(1 - low, 1 + high)
        self.clipped += int((bounded != ratio).sum())
        if self.objective == "cispo":
            return -bounded.detach() * a * new
        terms = -torch.minimum(ratio * a, bounded * a)
        if cap := self.more.get("dual"):
            self.capped += int(((a < 0) & (terms > -cap * a)).sum())
            return torch.where(a < 0, torch.minimum(terms, -cap * a), terms)
        return terms

    def mpo(self, samples, new, reference):
        h, pairs = [0.1 * (own - other).sum() for own, other in zip(new, reference, strict=True)], []
        for group in {sample.group for sample in samples}:
            a, b, c, d = sorted(
                (n for n, s in enumerate(samples) if s.group == group), key=lambda n: -samples[n].reward
            )
            pairs += [(a, d), (b, c)]
        self.implicit += [h[n].item() for pair in pairs for n in pair]
        delta = statistics.fmean(self.implicit)
        losses = [
            -0.8 * F.logsigmoid(h[c] - h[j])
            - 0.2 * (F.logsigmoid(h[c] - delta) + F.logsigmoid(delta - h[j]))
            - new[c].mean()
            for c, j in pairs
        ]
        return sum(losses) / len(pairs)

    def reduce(self, terms):
        if self.mean == "response":
            return sum(each.mean() for each in terms) / len(terms)
        return torch.cat(terms).sum() / (sum(map(len, terms)) if self.mean == "token" else len(terms) * LONGEST)

    def step(self, samples):
        with torch.no_grad():
            old, reference, values = (
                [self.outputs(m, s) for s in samples] for m in (self.model, self.start, self.critic)
            )
        (advantages, returns), losses, value_losses = self.advantages(samples, old, reference, values), [], []
        for _ in range(EPOCHS):
            new = [self.outputs(self.model, sample) for sample in samples]
            terms = [
                self.policy_terms(n, o, a)
                + (0.3 * kl(self.more["loss_kl"], n - r) if "loss_kl" in self.more else 0)
                - self.more.get("sft", 0) * (sample.reward >= 1) * n
                for sample, n, o, r, a in zip(samples, new, old, reference, advantages, strict=True)
            ]
            loss = self.mpo(samples, new, reference) if self.objective == "mpo" else self.reduce(terms)
            losses.append(descend(self.model, loss, RATE))
            if self.advantage == "gae":
                terms = []
                for sample, before, target in zip(samples, values, returns, strict=True):
                    value = self.outputs(self.critic, sample)
                    plain, near = (value - target) ** 2, (before + (value - before).clamp(-0.05, 0.05) - target) ** 2
                    self.value_clipped += int((near > plain + 1e-6).sum())
                    terms.append(torch.maximum(plain, near) / 2)
                value_losses.append(descend(self.critic, self.reduce(terms), CRITIC_RATE))
        return np.mean(losses, 0), np.mean(value_losses or [(0, 0)], 0)


def descend(model, loss, rate):
    model.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), rate).step()
    return loss.item(), norm.item()


KL = {"kl_coef": 0.3}
METHODS = {
    "dapo": ({"name": "dapo"}, {"advantage": "grpo", "mean": "token", "clip": (0.2, 0.28)}),
    "dr_grpo": ({"name": "dr_grpo"}, {"advantage": "centred", "mean": "fixed"}),
    "rloo": ({"name": "rloo", "kl_estimator": "k1", **KL}, {"advantage": "rloo", "loss_kl": "k1"}),
    "reinforce_pp": (
        {"name": "reinforce_pp", "gamma": 0.9, **KL},
        {"advantage": "reinforce", "mean": "token", "gamma": 0.9, "reward_kl": "k1"},
    ),
    "baseline": ({"name": "reinforce_pp_baseline", **KL}, {"advantage": "baseline", "mean": "token", "loss_kl": "k2"}),
    "gspo": ({"name": "gspo"}, {"advantage": "grpo", "objective": "gspo", "clip": (3e-4, 4e-4)}),
    "cispo": ({"name": "cispo"}, {"advantage": "grpo", "objective": "cispo", "mean": "token", "clip": (1, 0.2)}),
    "opmd": ({"name": "opmd"}, {"advantage": "centred", "objective": "opmd"}),
    "mpo": ({"name": "mpo"}, {"advantage": "grpo", "objective": "mpo"}),
    "ppo": (
        {"name": "ppo", "gamma": 0.95, "gae_lambda": 0.8, "kl_estimator": "k2", **KL},
        {"advantage": "gae", "mean": "token", "gamma": 0.95, "lam": 0.8, "reward_kl": "k2"},
    ),
    "dual-sft-k3-reward": (
        {"dual_clip": 1.05, "sft_coef": 0.4, "kl_in": "reward", "kl_estimator": "k3", **KL},
        {"advantage": "grpo", "dual": 1.05, "sft": 0.4, "reward_kl": "k3"},
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_value_and_gradient_follow_the_formulas(tiny_model, name):
    """Half the samples are episodes with rewards on their tokens, and packs hold only a few."""
    folder, (algorithm, spelt_out) = tiny_model("llama_linear_rope"), METHODS[name]
    settings = {
        "algorithm": algorithm | {"epochs": EPOCHS, "updates_per_rollout": EPOCHS},
        "trainer.micro_batch_tokens": 40,
    }
    settings |= {"optimizer": {"name": "sgd", "lr": RATE}, "rollout.max_new_tokens": LONGEST}
    settings |= {"critic": {"lr": CRITIC_RATE, "value_clip": 0.05}} if name == "ppo" else {}
    policy, literal = start_policy(configure(folder, settings)), Literal(folder, **spelt_out)
    for seed in range(2):
        samples = [replace(each, reward=2 * each.reward) for each in tiny.with_observations(tiny.random_samples(seed))]
        metrics, (actor, critic) = policy.train(policy.compute_advantages(samples)[0]).metrics, literal.step(samples)
        assert (metrics["train/loss"], metrics["train/grad_norm"]) == pytest.approx(actor, rel=1e-4, abs=1e-5)
        assert (metrics.get("critic/loss", 0), metrics.get("critic/grad_norm", 0)) == pytest.approx(critic, rel=1e-4)
        assert_same_weights(snapshot(policy), literal.model.state_dict(), 5e-6)
    assert name in ("opmd", "mpo") or metrics["train/clip_share"] > 0 < literal.clipped
    assert (literal.value_clipped > 0, literal.capped > 0) == (name == "ppo", "dual" in name)


@pytest.mark.parametrize("name", ["cispo", "opmd", "sft-term"])
def test_a_tied_group_is_skipped_only_if_the_formulas_give_it_no_gradient(tiny_model, name):
    algorithm, spelt_out = METHODS.get(name, ({"sft_coef": 0.4}, {"advantage": "grpo", "sft": 0.4}))
    folder = tiny_model("llama_linear_rope")
    settings = {"algorithm": algorithm | {"epochs": EPOCHS, "updates_per_rollout": EPOCHS}}
    policy = start_policy(configure(folder, settings | {"optimizer": {"name": "sgd", "lr": RATE}}))
    literal = Literal(folder, **spelt_out)
    samples = [replace(each, reward=each.reward if each.group else 1.0) for each in tiny.random_samples()]
    metrics = policy.train(policy.compute_advantages(samples)[0]).metrics
    literal.step(samples)
    assert_same_weights(snapshot(policy), literal.model.state_dict(), 5e-6)
    assert (metrics["train/computed_tokens"] < metrics["train/tokens"]) == (name == "cispo")


@pytest.mark.parametrize("kind", ["grpo", "centred", "rloo", "reinforce_baseline"])
def test_ties_and_groups_of_one_have_no_advantage(kind):
    samples = [replace(each, reward=0.1 + 0.7 * each.group) for each in tiny.random_samples(group_size=3)[:7]]
    assert estimate_advantages(samples, AlgorithmConfig(advantage=kind), None, None)[0] == [0] * 7
    if kind != "reinforce_baseline":  # Its whitening shifts all of a step's tokens alike.
        samples[0] = replace(samples[0], reward=5)
        assert estimate_advantages(samples, AlgorithmConfig(advantage=kind), None, None)[0][3:] == [0] * 4
