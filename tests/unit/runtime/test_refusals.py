"""Layouts and backends that cannot work are refused with the reason, and with what would work."""

import re
import warnings
from contextlib import nullcontext

import pytest

from megatron_rl.actor.compat import import_megatron
from megatron_rl.config.megatron_options import MegatronOptions
from megatron_rl.runtime.hardware import Hardware, local_device
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.plan.shapes import published_shape
from moe.errors import InputError
from moe.opening import open_model
from tests.support.harness import configure


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "message"),
    [
        ("llama", 3, {"parallel.tp": 2}, "tp x cp x pp is 2, which does not divide the 3 running ranks"),
        ("qwen3_moe", 2, {"parallel": {"ep": 2, "pp": 2}}, "etp x ep x pp is 4, which does not divide the 2 running"),
        ("llama", 3, {"parallel.tp": 3}, "tp=3 does not divide the model's 4 attention heads or 64 MLP units or 2 key"),
        ("llama", 8, {"parallel.tp": 8}, "4 attention heads. These would work: [1, 2, 4]"),
        ("qwen3_moe", 5, {"parallel.ep": 5}, "12 experts. These would work: [1, 2, 3, 4, 6, 12]"),
        ("qwen3_moe", 3, {"parallel.etp": 3}, "16 units in an expert. These would work: [1, 2, 4, 8, 16]"),
        ("llama", 2, {"parallel.ep": 2}, "this model has none. Set both to 1"),
        ("llama", 4, {"parallel.pp": 4}, "pp x vpp is 4, more than the model's 3 layers"),
        ("llama", 2, {"parallel": {"pp": 2, "stage_layers": [1, 1]}}, "adds up to 2, but must add up to the model's 3"),
        ("llama", 1, {"rollout": {"engine": "sglang", "tp": 3}}, "rollout.tp=3 does not divide the model's 4 atten"),
        ("llama", 1, {"rollout": {"engine": "sglang", "tp": 2, "ep": 2}}, "rollout.ep splits experts"),
        ("qwen3_moe", 1, {"rollout.engine": "sglang"}, "has dense layers, which SGLang's Qwen3Moe does not implement"),
        ("qwen3_next", 8, {"parallel": {"tp": 2, "cp": 4}}, "cp=4 does not divide the model's 2 linear key heads on a"),
        ("gpt_oss", 2, {"parallel.etp": 2}, "Set it to 1, and spread the experts with parallel.ep"),
        ("gemma2", 1, {"model.megatron.bias_activation_fusion": True}, "fuses SwiGLU"),
        ("llama", 1, {"model.backend": "te"}, "model.backend=te needs a CUDA device"),
        ("llama", 1, {"model.megatron.gradient_accumulation_fusion": True}, "needs a CUDA device and NVIDIA's apex"),
    ],
)
def test_refusal(tiny_model, family, ranks, settings, message):
    folder, cpu = tiny_model(family), Hardware(on_gpu=False, native_bf16=False)
    with pytest.raises(InputError, match=re.escape(message)):
        resolve_run_spec(configure(folder, settings), open_model(folder), cpu, ranks)


FP8 = {"fp8": "hybrid"}
WITHOUT_FIRST = FP8 | {"first_last_layers_bf16": True}


@pytest.mark.parametrize(
    ("source", "tp", "options", "message"),
    [
        ("Qwen/Qwen3.5-35B-A3B", 4, FP8, None),
        ("Qwen/Qwen3.5-35B-A3B", 8, FP8, "multiples of 16, and a rank's share of in_proj in layer 0 is 1544 x 2048"),
        ("Qwen/Qwen3.5-35B-A3B", 4, FP8 | {"fp8_recipe": "mxfp8"}, "multiples of 32"),
        ("zai-org/GLM-4.5-Air", 8, FP8, "linear_fc2 in layer 0 is 4096 x 1368"),
        ("zai-org/GLM-4.5-Air", 8, WITHOUT_FIRST, None),
        ("zai-org/GLM-4.5-Air", 8, WITHOUT_FIRST | {"num_layers_at_start_in_bf16": 0}, "4096 x 1368"),
        (
            "moonshotai/Moonlight-16B-A3B-Instruct",
            1,
            {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
            "core_attn has no effect",
        ),
    ],
)
def test_megatron_options_that_the_models_layers_cannot_take(source, tp, options, message):
    config = configure(source, {"model.backend": "te", "model.megatron": options, "parallel.tp": tp})
    with pytest.raises(InputError, match=re.escape(message)) if message else nullcontext():
        assert resolve_run_spec(config, published_shape(source), Hardware.assumed(on_gpu=True), 8).use_te


def test_a_choice_of_transformer_engines_attention_draws_a_warning_where_ours_runs(tiny_model, caplog):
    folder = tiny_model("llama", head_dim=256)
    config = configure(folder, {"model.backend": "te", "model.megatron.attention_backend": "flash"})
    run_spec = resolve_run_spec(config, open_model(folder), Hardware.assumed(on_gpu=True), 1)
    assert (run_spec.training_kernel, run_spec.packing.share_prompts) == ("gpu", True)
    assert "attention_backend has no effect" in caplog.text


def test_every_megatron_option_is_one_that_megatron_has():
    import_megatron(local_device())
    from megatron_rl.actor.model import TransformerConfig
    from megatron_rl.actor.optimizer import DistributedDataParallelConfig

    options = MegatronOptions.model_construct(**dict.fromkeys(MegatronOptions.model_fields, True))
    with warnings.catch_warnings(action="ignore"):  # True is not of every option's type.
        model, replicas = options.for_model(), options.for_data_parallel()
    assert model.keys() | replicas.keys() == MegatronOptions.model_fields.keys()
    assert model.keys() < TransformerConfig.__dataclass_fields__.keys()
    assert replicas.keys() < DistributedDataParallelConfig.__dataclass_fields__.keys()
