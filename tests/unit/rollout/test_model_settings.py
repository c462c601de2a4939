"""What a server is told about the fields of config.json that SGLang would read in its own way."""

import math
from pathlib import Path

import pytest

from moe.errors import ModelError
from moe.families import read_config
from moe.folder import ModelFolder
from moe.precision import Precision
from rollout.sglang.model import model_settings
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


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("granite_moe", {"rope_scaling": YARN}, "yarn RoPE scaling"),
        ("qwen3_moe", {"mlp_only_layers": [], "tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_what_sglang_ignores_is_refused(family, changes, message):
    with pytest.raises(ModelError, match=message):
        overrides(family, changes)
