"""A config.json that leaves fields out, or spells them as transformers 4 did, means what it means to transformers."""

import json
import random

import pytest
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe.errors import ModelError
from moe.families import read_config
from tests.support import tiny

FAMILIES = [name for name, fields in tiny.FAMILIES.items() if fields["model_type"] != "bailing_moe"]
# Large enough for every family's default heads and groups. A size that is left out would not match the tensors.
SIZES = {"hidden_size": 1024, "num_attention_heads": 32, "num_hidden_layers": 7, "max_position_embeddings": 8192}
ALWAYS_GIVEN = {"model_type", "vocab_size", "intermediate_size", "moe_intermediate_size", *SIZES}
ALWAYS_GIVEN |= {"num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"}
ALWAYS_GIVEN |= {"num_key_value_heads", "shared_expert_intermediate_size", "qk_rope_head_dim"}
WINDOWS = {"use_sliding_window": [True, False], "sliding_window": [None, 9], "max_window_layers": [0, 3]}


def in_old_spelling(config):
    section = dict(config.get("rope_parameters") or {})
    lifted = {key: section.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in section}
    rest = {key: value for key, value in config.items() if key != "rope_parameters"}
    return {"rope_scaling": section if "rope_type" in section else None} | rest | lifted


def meaning(config):
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
    return read_config(config | {"architectures": [name]}, "model")


def as_transformers_saves(config):
    return json.loads(AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string(use_diff=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_fields_that_are_left_out_have_transformers_defaults(family):
    """transformers fills in every default when it saves a config, and lists each layer's type."""
    rng = random.Random(0)
    full = tiny.SHAPE | tiny.FAMILIES[family] | SIZES
    full |= {key: 48 for key in ("n_routed_experts", "linear_num_value_heads") if key in full}
    for chance in (0, 1, *[0.5] * 10):
        config = {key: value for key, value in full.items() if key in ALWAYS_GIVEN or rng.random() < chance}
        if "n_routed_experts" in full and not {"n_group", "topk_group"} <= config.keys():
            config = {key: value for key, value in config.items() if key not in ("n_group", "topk_group")}
        if family.startswith(("qwen2", "qwen3_moe")) or family in ("qwen3", "mistral", "mixtral"):
            config |= {key: rng.choice(values) for key, values in WINDOWS.items() if rng.random() < 0.7}
        saved = as_transformers_saves(config)
        if "sliding_attention" in (saved.get("layer_types") or []) and not saved["sliding_window"]:
            continue  # transformers cannot run this either.
        assert meaning(config) == meaning(saved), config
        assert meaning(in_old_spelling(config)) == meaning(saved), config


def test_a_mistral_with_layer_types_slides_only_where_they_say():
    types = ["full_attention", "sliding_attention", "full_attention"]
    architecture, _ = meaning(tiny.SHAPE | tiny.FAMILIES["mistral"] | {"layer_types": types})
    assert [spec.attention.window for spec in architecture.layer_specs] == [None, 5, None]


def test_deepseek_v2_warns_that_its_gates_are_never_renormalised(caplog):
    architecture, _ = meaning(tiny.SHAPE | tiny.FAMILIES["deepseek_v2"] | {"norm_topk_prob": True})
    assert not architecture.experts.normalize
    assert "norm_topk_prob has no effect" in caplog.text


def test_a_multimodal_config_needs_its_text_section():
    with pytest.raises(ModelError, match="text_config is missing"):
        read_config({"architectures": ["Qwen3_5ForConditionalGeneration"], **tiny.SHAPE}, "model")
