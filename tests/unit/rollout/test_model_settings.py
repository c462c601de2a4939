"""What a server is told about the fields of config.json that SGLang would read in its own way."""

import math
import os
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe.errors import ModelError
from moe.families import read_config
from moe.folder import ModelFolder
from moe.opening import open_model
from moe.precision import Precision
from moe.weights import in_buckets
from rollout.sglang.corrections import build_corrected
from rollout.sglang.model import model_settings, require_startable
from tests.unit.moe.test_config_meaning import ORIGINAL, YARN, config_of


def overrides(family, changes):
    config = config_of(family, {"head_dim": 12} | changes)
    model = ModelFolder("model", Path("model"), config, *read_config(config, "model"))
    return model_settings(model, Precision()).get("json_model_override_args")


def test_a_server_gets_the_trainers_rope():
    assert overrides("qwen3", {"rope_scaling": YARN | {ORIGINAL: 64}}) is None
    assert overrides("qwen3", {"rope_scaling": YARN, ORIGINAL: 64})["rope_parameters"][ORIGINAL] == 64
    parameters = overrides("qwen2", {"rope_scaling": YARN | {"attention_factor": 0.9}})["rope_parameters"]
    assert parameters["attn_factor"] * (1 + 0.1 * math.log(4)) == pytest.approx(0.9)
    assert overrides("llama", {"rope_is_neox_style": False}) == {"rope_is_neox_style": True}


def model_of(folder, **edits):
    config = open_model(folder).config | edits
    return ModelFolder("model", folder, config, *read_config(config, "model"))


LINEAR = {"rope_type": "linear", "factor": 2.0}
FULL, DELTA = "full_attention", "linear_attention"


@pytest.mark.parametrize(
    ("family", "edits", "message"),
    [
        ("granite_moe", {"head_dim": 12, "rope_scaling": YARN}, "yarn RoPE scaling"),
        ("mixtral", {"head_dim": 12, "rope_scaling": LINEAR}, "linear RoPE scaling"),
        ("gemma2", {"rope_scaling": LINEAR}, "linear RoPE scaling"),
        ("gemma3", {"rope_parameters": {"sliding_attention": LINEAR}}, "RoPE scaling in its sliding layers"),
        ("deepseek_v3", {"rope_scaling": LINEAR}, "linear RoPE scaling"),
        ("deepseek_v3", {"rope_scaling": YARN | {"truncate": False}}, "truncate=false"),
        ("qwen3_moe_all_routed", {"tie_word_embeddings": True}, "tie_word_embeddings=true"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings=false"),
        ("mistral", {"sliding_window": 1}, "a sliding_window of 1"),
        ("qwen2_moe", {}, "a head_dim of its own"),
        ("olmoe", {}, "fewer key-value heads"),
        ("olmoe", {"num_key_value_heads": 4, "norm_topk_prob": True}, "norm_topk_prob=true"),
        ("olmoe", {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}, "an rms_norm_eps other than 1e-05"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3_5", {"layer_types": [DELTA, FULL, FULL]}, "regular intervals"),
        ("qwen3_5", {"layer_types": [DELTA] * 3}, "regular intervals"),
        ("glm4_moe", {"n_shared_experts": 0}, "no shared expert"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "a dense layer after"),
    ],
)
def test_what_sglang_ignores_is_refused(family, edits, message, tiny_model):
    with pytest.raises(ModelError, match=f"{message}.*Use rollout.engine=embedded"):
        model_settings(model_of(tiny_model(family), **edits), Precision())


@pytest.mark.parametrize(
    ("family", "refused", "accepted", "message"),
    [
        ("qwen3_next", (False, 1, 1), (True, 2, 2), "needs a GPU for the gated delta nets"),
        ("qwen2", (False, 1, 1), (True, 1, 1), "ignores the head_dim"),
        ("olmoe", (True, 2, 1), (True, 1, 1), "Set rollout.tp=1"),
        ("gpt_oss", (True, 2, 2), (True, 2, 1), "Set rollout.ep=1"),
    ],
)
def test_a_server_that_could_not_start_is_refused(family, refused, accepted, message, tiny_model):
    model = open_model(tiny_model(family))
    require_startable(model, *accepted)
    with pytest.raises(ModelError, match=message):
        require_startable(model, *refused)


@pytest.mark.parametrize("values", [1, 2400, 5000, 10**6])
def test_the_two_down_projections_of_a_layer_share_a_bucket(values, tiny_model):
    table = open_model(tiny_model("deepseek_v3")).table
    buckets = [[stored.name for stored in bucket] for bucket in in_buckets(table, values)]
    assert sorted(name for bucket in buckets for name in bucket) == sorted(table)
    for layer in range(3):
        pair = {f"model.layers.{layer}.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")}
        assert any(pair <= set(bucket) for bucket in buckets)
    assert all(len(bucket) <= 2 for bucket in buckets if sum(table[name].size for name in bucket) > values)


@pytest.mark.parametrize("has_windows", [False, True])
def test_flashinfer_prefills_a_model_with_windows_through_its_cache(has_windows, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    model = SimpleNamespace(get_attention_sliding_window_size=lambda: 4) if has_windows else SimpleNamespace()
    config = SimpleNamespace(hf_config=SimpleNamespace(), hf_text_config=SimpleNamespace(), dtype=None)
    build_corrected(lambda _: model, config)
    backend = distribution("sglang").locate_file("sglang/srt/layers/attention/flashinfer_backend.py").read_text()
    assert [f"self.use_paged = envs.{name}.get()" in backend for name in os.environ] == [True] * has_windows
