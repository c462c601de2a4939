"""A model whose layers all differ, in every part that works from layer specs, against a plain implementation."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from megatron_rl.runtime.flops import Costs
from megatron_rl.runtime.layout import check_layout
from megatron_rl.utils.errors import ConfigError
from moe import families
from moe.families.ling_lite import LingLite
from moe.opening import open_model
from rollout.types import Request, Sampling
from tests.support import tiny
from tests.support.harness import assert_same_weights, configure, embedded_engine, planned, snapshot, start_policy
from tests.support.references import PlainLing, response_logprobs, stored_tensors

CONFIG = tiny.SHAPE | tiny.FAMILIES["ling_lite"] | {"architectures": ["UnevenLing"], "first_k_dense_replace": 2}
LAYERS = [
    {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "intermediate_size": 40, "rope_theta": 50},
    {"num_key_value_heads": 1, "use_qk_norm": True, "rms_norm_eps": 0.3, "partial_rotary_factor": 0.5},
    {"use_qkv_bias": False, "rms_norm_eps": 0.1},
]
"""How each layer's config differs from the model's."""


class UnevenLing(LingLite):
    weight_names = LingLite.weight_names | {
        "q_norm": "model.layers.{layer}.attention.query_layernorm.weight",
        "k_norm": "model.layers.{layer}.attention.key_layernorm.weight",
    }

    def architecture(self):
        specs = [LingLite.architecture(self.model_copy(update=own)).layer_specs[n] for n, own in enumerate(LAYERS)]
        return replace(super().architecture(), layer_specs=tuple(specs))


class PlainUnevenLing(PlainLing):
    def _norm(self, x, name):
        """Every layer begins with a norm, so this is where the config changes."""
        layer = re.match(r"model\.layers\.(\d)", name)
        self.config = CONFIG | (LAYERS[int(layer[1])] if layer else {})
        return super()._norm(x, name)


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    """Each layer's tensors come from an ordinary model with that layer's config."""
    monkeypatch.setattr(families, "_families", lambda: {"UnevenLing": UnevenLing})
    tensors = {}
    for number, own in enumerate(LAYERS):
        for name, tensor in stored_tensors(tiny_model("ling_lite", first_k_dense_replace=2, **own)).items():
            if f"layers.{number}." in name or "layers" not in name:
                tensors[name] = tensor.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tiny.write_tokenizer(tmp_path)
    return tmp_path


def test_the_trainer_and_the_engine_follow_each_layers_spec(folder):
    reference = PlainUnevenLing(folder, CONFIG)
    policy = start_policy(configure(folder))
    samples = tiny.random_samples(groups=2, group_size=3, longest=40)
    for sample, actual in zip(samples, policy.log_probs(samples), strict=True):
        expected = response_logprobs(reference, sample.prompt_ids, sample.response_ids)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
    assert_same_weights(snapshot(policy), stored_tensors(folder))
    engine = embedded_engine(folder)
    engine.load_weights(policy.weights())
    requests = [Request(sample.prompt_ids, seed) for seed, sample in enumerate(samples)]
    for request, done in zip(requests, engine.generate(requests, Sampling(70, 1.0, tiny.STOPS)), strict=True):
        expected = response_logprobs(reference, request.prompt_ids, done.ids)
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)


def test_the_plan_counts_each_layers_own_sizes(folder):
    plan = planned(configure(folder), ranks=1)
    assert plan["parameters"] == sum(map(torch.numel, stored_tensors(folder).values()))
    assert plan["engine"]["cache_bytes_a_token"] == 4 * 2 * (3 * 8 + 1 * 16 + 2 * 16)  # fp32, K and V.
    assert Costs.of(open_model(folder).architecture).per_pair == 4 * (6 * 8 + 4 * 16 + 4 * 16)


def test_a_layout_must_divide_every_layer(folder):
    with pytest.raises(ConfigError, match=re.escape("tp=2 does not divide the model's 3 key-value heads")):
        check_layout(configure(folder, {"parallel.tp": 2}), open_model(folder).architecture, 2)
