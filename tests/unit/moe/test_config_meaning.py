"""Each way in which a config.json can state its RoPE means what it means to transformers."""

import json
import random

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from moe.errors import ModelError
from moe.families import read_config
from moe.opening import open_model
from moe.upcycle import plan_upcycling
from tests.support import tiny

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "granite_moe": "GraniteMoe"}


def config_of(family, changes):
    plain = {key: value for key, value in tiny.FAMILIES[family].items() if key != "rope_parameters"}
    return tiny.SHAPE | plain | {"architectures": [CLASSES[family] + "ForCausalLM"]} | changes


def assert_same_rope(rope, config):
    expected = LlamaRotaryEmbedding(AutoConfig.for_model(**json.loads(json.dumps(config))))
    torch.testing.assert_close(rope.frequencies(), expected.inv_freq, rtol=1e-5, atol=0, msg=str(config))
    assert rope.amplitude() == pytest.approx(expected.attention_scaling), config


def rope_of(config):
    return read_config(config, "model")[0].layer_specs[0].attention.rope


@pytest.mark.parametrize("family", CLASSES)
@pytest.mark.parametrize("scaling", [YARN, YARN | {ORIGINAL: 256}, LLAMA3, LLAMA3 | {ORIGINAL: 256}], ids=str)
def test_the_original_length_at_the_top_level_wins(family, scaling):
    config = config_of(family, {"rope_scaling": scaling, ORIGINAL: 64})
    assert rope_of(config).original_max_position_embeddings == 64
    assert_same_rope(rope_of(config), config)


def test_settings_in_any_place_mean_what_they_do_to_transformers():
    rng = random.Random(0)

    def some_of(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}

    def section():
        yarn = some_of(attention_factor=[0.7, 1.0, None], beta_fast=[0.5, 16, None], beta_slow=[2, 40, None])
        yarn |= some_of(mscale=[0, 0.7, 1.0], mscale_all_dim=[0, 0.7, 1.3], truncate=[True, False])
        llama3 = LLAMA3 | some_of(low_freq_factor=[0.5, 4.0])
        fields = dict(
            rng.choice([{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}, llama3, YARN | yarn])
        )
        if fields["rope_type"] == "yarn":
            fields["factor"] = rng.choice([0.5, 1.0, 4.0])
        fields[rng.choice(["type", "rope_type"])] = fields.pop("rope_type")
        return fields | some_of(rope_theta=[100.0, 1e6], original_max_position_embeddings=[4, 128, 10**6])

    for _ in range(300):
        changes = some_of(rope_theta=[500, 5e5], original_max_position_embeddings=[32, 2048])
        changes |= some_of(rope_scaling=[section(), section(), None, {}], rope_parameters=[section(), section(), None])
        config = config_of(rng.choice(list(CLASSES)), changes)
        assert_same_rope(rope_of(config), config)


def test_an_upcycled_model_keeps_the_original_length_from_the_top_level(tmp_path):
    config = config_of("qwen2", {"rope_scaling": YARN, ORIGINAL: 64})
    (tmp_path / "config.json").write_text(json.dumps(config))
    moe = plan_upcycling(open_model(tmp_path), tmp_path / "moe", experts=4, top_k=2)
    assert_same_rope(rope_of(moe.config), config)


def test_a_theta_that_rope_scaling_hides_draws_a_warning(caplog):
    config = config_of("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN})
    assert_same_rope(rope_of(config), config)
    assert "So rope_theta is 10000, and not 1000000.0" in caplog.text


def test_the_number_of_experts_is_read_from_the_alias_that_transformers_prefers():
    config = config_of("qwen3_moe", {"num_local_experts": 6})
    assert read_config(config, "model")[0].experts.count == AutoConfig.for_model(**config).num_experts == 6


@pytest.mark.parametrize("model_type", ["yi", None])
def test_a_model_type_that_transformers_does_not_know_changes_nothing(model_type):
    long = {"max_position_embeddings": 8192}
    renamed = config_of("llama", long | {"model_type": model_type})
    assert read_config(renamed, "model") == read_config(config_of("llama", long), "model")


def test_a_mistral_without_a_window_is_a_llama():
    mistral = config_of("llama", {"model_type": "mistral", "sliding_window": None})
    assert read_config(mistral, "model") == read_config(config_of("llama", {}), "model")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor is not implemented"),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0}}, "attention_factor is 0"),
        ("qwen3", {"rope_scaling": YARN | {"beta_slow": 0}}, "beta_slow is 0"),
        ("qwen3", {"rope_scaling": YARN | {"factor": None}}, "needs a factor"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "full_attention is not implemented"),
        ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "high_freq_factor is below"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen2", {"is_causal": False}, "is_causal is False"),
        ("qwen2", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config is"),
        ("llama", {"model_type": "granite"}, "model_type is 'granite'"),
        ("qwen3", {"model_type": "qwen2"}, "model_type is 'qwen2'"),
    ],
)
def test_what_would_compute_something_else_is_refused_by_name(family, changes, message):
    with pytest.raises(ModelError, match=message):
        read_config(config_of(family, changes), "model")
