"""A new per-token field reaches the loss on a real actor, with no change to the code between."""

from dataclasses import replace

import numpy as np
import torch

from tests.support import tiny
from tests.support.harness import configure, start_policy


def test_a_samples_own_fields_reach_the_loss(tiny_model, monkeypatch):
    policy = start_policy(configure(tiny_model("llama")))
    from megatron_rl.actor import actor

    def with_fields(sample):
        fed = np.concatenate([sample.prompt_ids, sample.response_ids[:-1]])
        return replace(sample, target_fields={"half": sample.response_ids / 2}, input_fields={"double": 2 * fed})

    def checking_loss(logprobs, entropy, batch, *rest, real=actor.policy_loss):
        assert torch.equal(batch.input("double").long(), 2 * batch.tokens)
        halves.extend(batch.target("half").tolist())
        return real(logprobs, entropy, batch, *rest)

    samples, halves = [*map(with_fields, tiny.random_samples())], []
    monkeypatch.setattr(actor, "policy_loss", checking_loss)
    policy.train(policy.compute_advantages(samples).mini_batches)
    assert sorted(halves) == sorted(token / 2 for sample in samples for token in sample.response_ids.tolist())
