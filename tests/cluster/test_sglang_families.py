"""Each family on a real SGLang server: it takes a run's syncs, and then samples and routes as the trainer does."""

import json
import shutil
from dataclasses import replace

import pytest

from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.trainer.job import train
from megatron_rl.workers import server_args
from moe.opening import open_model
from rollout.sglang.model import RANDOM_WEIGHTS, reads_weight_files
from tests.support.harness import configure, read_rows, write_rows
from tests.support.references import load_reference, response_logprobs
from tests.support.server_forks import server_forks

pytestmark = pytest.mark.long

WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 5000.0, "original_max_position_embeddings": 64}
CLASSES = [
    *(f"{name}ForCausalLM" for name in ("DeepseekV3", "Glm4Moe", "Glm4MoeLite", "GptOss", "Gemma2", "Gemma3")),
    *(f"{name}ForCausalLM" for name in ("Mistral", "Mixtral", "Olmoe", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")),
    *("Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "Gemma3ForConditionalGeneration"),
]


def case(family, name=None, slow=False, edits=None, **changes):
    """`changes` go to transformers as it makes the model. `edits` go to its config.json, where ... deletes a field."""
    return pytest.param(family, changes, edits or {}, id=name or family, marks=[pytest.mark.slow] if slow else [])


CASES = [
    case("deepseek_v2", edits={"norm_topk_prob": True}),
    case("deepseek_v3", rms_norm_eps=1e-2),
    case("glm4_moe"),
    case("glm4_moe_lite"),
    case("gpt_oss", swiglu_alpha=1.3),
    case("gemma2", layer_types=("full_attention", "sliding_attention", "sliding_attention")),
    case("gemma3", "gemma3-with-vision", vision=True),
    case("mistral"),
    case("mixtral", head_dim=12),
    case("olmoe", num_key_value_heads=4),
    case("qwen2_moe", head_dim=12),
    case("qwen3_next"),
    case("qwen3_5_moe", "qwen3_5_moe-with-vision", vision=True),
    case("qwen3_5", "qwen3_5-with-vision", slow=True, vision=True),
    case("qwen3_5", slow=True),
    case("qwen3_5_moe", slow=True),
    case("gemma3", slow=True),
    case("qwen2", "qwen2-with-windows", slow=True, max_window_layers=1, **WINDOWS),
    case("qwen3", "qwen3-with-windows", slow=True, max_window_layers=1, **WINDOWS),
    case("qwen3_moe_all_routed", "qwen3_moe-with-windows", slow=True, **WINDOWS),
    case(
        "qwen3",
        "yarn-with-one-mscale",
        slow=True,
        edits={"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0}},
    ),
    case("deepseek_v2", "deepseek_v2-greedy", slow=True, topk_method="greedy", edits={"rope_parameters": YARN}),
    case(
        "deepseek_v3",
        "moonlight",
        slow=True,
        q_lora_rank=None,
        n_group=1,
        topk_group=1,
        edits={"rope_parameters": ..., "rope_theta": 50000.0, "auto_map": {"AutoConfig": "absent.Config"}},
    ),
    case(
        "deepseek_v3",
        "kimi_k2",
        slow=True,
        edits={
            "model_type": "kimi_k2",
            "auto_map": {"AutoConfig": "absent.Config"},
            "rope_parameters": ...,
            "rope_theta": 5000.0,
            "rope_scaling": {
                "type": "yarn",
                "factor": 8,
                "mscale_all_dim": 0.7,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    case("glm4_moe_lite", "glm4_moe_lite-two-dense", slow=True, mlp_layer_types=("dense", "dense", "sparse")),
    case(
        "qwen3_next",
        "qwen3_next-as-transformers-4",
        slow=True,
        edits={"rope_parameters": ..., "layer_types": ..., "rope_theta": 500.0, "full_attention_interval": 2},
    ),
    case(
        "gemma3",
        "gemma3-as-transformers-4",
        slow=True,
        edits={
            "rope_parameters": ...,
            "layer_types": ...,
            "sliding_window_pattern": 2,
            "rope_theta": 3000.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
]


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with server_forks(CLASSES, tmp_path_factory.mktemp("servers")) as start:
        yield start


@pytest.fixture
def server(forks, monkeypatch):
    """Starts a server with the arguments that a run would give it."""
    monkeypatch.setattr(server_args, "require_startable", lambda *_: None)  # The forks stand in for the delta kernels.

    def start(folder, settings=None):
        config = configure(folder, {"rollout.engine": "sglang", "rollout.max_batch": 8} | (settings or {}))
        model = open_model(folder)
        arguments = server_args.server_arguments(resolve_run_spec(config, model, Hardware.assumed(on_gpu=False), 1))
        arguments = replace(arguments, extra={"max_total_tokens": 2048, "chunked_prefill_size": 512})
        return forks(arguments if reads_weight_files(model) else arguments.with_fixed(**RANDOM_WEIGHTS))

    return start


@pytest.fixture
def run_on(settings, tmp_path):
    """Trains for two steps on a server, and checks that the server followed. Prompts are longer than any window."""

    def run(url, folder, changes=None):
        rows = write_rows(tmp_path / "long.jsonl", [{"prompt": f"say {n} plus 1 plus 2 briefly"} for n in range(4)])
        has_experts = open_model(folder).architecture.experts is not None
        rollout = {"engine": "sglang", "urls": url, "max_new_tokens": 9, "group_size": 2, "save": True}
        own = {"rollout": rollout | {"max_restarts": 0}, "data.train": rows, "optimizer.lr": 0.01}
        own |= {"router.replay": "rollout"} if has_experts else {}
        train(configure(folder, settings | own | (changes or {})))
        first, second = read_rows(tmp_path / "run/metrics.jsonl")
        assert max(first["mismatch/max"], second["mismatch/max"]) < 1e-4
        if has_experts:
            assert (first["router/agreement_min"], second["router/agreement_min"]) == (1, 1)

    return run


def edited(folder, target, edits):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text()) | edits
    (target / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return target


def distance(reference, rollouts):
    return max(
        abs(row["logprobs"] - response_logprobs(reference, row["prompt_ids"], row["response_ids"])).max()
        for row in read_rows(rollouts)
    )


@pytest.mark.parametrize(("family", "changes", "edits"), CASES)
def test_a_server_follows_the_trainer(family, changes, edits, tiny_model, server, run_on, tmp_path):
    folder = edited(tiny_model(family, **changes), tmp_path / "model", edits)
    with server(folder) as url:
        run_on(url, folder)
    # transformers has no class for Kimi K2.
    reference = load_reference(
        edited(folder, tmp_path / "known", {"model_type": "deepseek_v3"} if "model_type" in edits else {})
    )
    assert distance(reference, tmp_path / "run/rollouts/step_000001.jsonl") < 1e-4
    assert distance(reference, tmp_path / "run/rollouts/step_000002.jsonl") > 0.01
