"""Checkpoints in FP8 and MXFP4."""

from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from megatron_rl.trainer.evaluation.selection import write_candidate
from moe.errors import ModelError
from moe.families import read_config
from moe.opening import open_model
from moe.reader import WeightReader
from moe.weights import Part
from moe.writer import write_model
from tests.support import tiny
from tests.support.harness import assert_same_weights, command, configure, snapshot, start_policy
from tests.support.published import BLOCK, config_of, quantized_blocks, rewritten, write_fp8, write_mxfp4
from tests.support.references import load_reference, response_logprobs, stored_tensors

UP = "model.layers.0.mlp.up_proj.weight"


def compressed(strategy, **changes):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | changes
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def assert_reads_as(folder, meant):
    reader = WeightReader(open_model(folder))
    assert_same_weights({name: reader.whole(name, torch.float32) for name in meant}, meant)


@pytest.fixture(scope="module", params=["deepseek_v3", "qwen3_next", "gpt_oss"])
def pair(request, tiny_model, tmp_path_factory):
    """A quantised model, and the plain one that it stands for."""
    folder = tmp_path_factory.mktemp("pair")
    if request.param == "gpt_oss":
        source = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_local_experts=4)
        meant = write_mxfp4(source, folder / "quantized")
    else:
        source = tiny_model(request.param)
        meant = write_fp8(source, folder / "quantized")
    return SimpleNamespace(quantized=folder / "quantized", plain=rewritten(source, folder / "plain", meant))


@pytest.fixture(scope="module")
def readers(pair):
    model = open_model(pair.plain)
    matrices = {part: shape for part, shape in model.architecture.part_shapes().items() if len(shape) == 2}
    return WeightReader(open_model(pair.quantized)), WeightReader(model), matrices


@hypothesis.settings(max_examples=60)
@hypothesis.given(data=st.data())
def test_any_slice_has_the_plain_models_values(readers, data):
    quantized, plain, matrices = readers
    part = data.draw(st.sampled_from(list(matrices)))
    bounds = [sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in matrices[part]]
    rows, columns = (slice(*each) for each in bounds)
    assert torch.equal(quantized.read(part, rows, columns).float(), plain.read(part, rows, columns))


def test_it_counts_as_the_plain_model_but_not_as_stored_in_any_type(readers):
    quantized, plain, _ = readers
    assert quantized.fingerprint() == plain.fingerprint()
    assert plain.is_stored_as(torch.float32)
    assert not any(map(quantized.is_stored_as, (torch.float32, torch.bfloat16)))
    assert not quantized.has_other_names


def test_a_float32_trainer_rounds_nothing_and_exports_a_plain_model(pair, tmp_path):
    policy = start_policy(configure(pair.quantized))
    [sample] = tiny.random_samples(groups=1, group_size=1)
    expected = response_logprobs(load_reference(pair.plain), sample.prompt_ids, sample.response_ids)
    np.testing.assert_allclose(policy.log_probs([sample])[0], expected, atol=1e-4, rtol=0)
    policy.export(tmp_path / "hf")
    assert_same_weights(stored_tensors(tmp_path / "hf"), stored_tensors(pair.plain))
    assert config_of(tmp_path / "hf") == config_of(pair.plain)


def test_the_export_command_dequantises(pair, tmp_path):
    assert command("export", pair.quantized, tmp_path / "out", "--dtype", "bfloat16").returncode == 0
    plain = stored_tensors(pair.plain)
    expected = {name: each if "correction_bias" in name else each.bfloat16() for name, each in plain.items()}
    assert_same_weights(stored_tensors(tmp_path / "out"), expected)
    assert config_of(tmp_path / "out") == config_of(pair.plain) | {"dtype": "bfloat16"}


@pytest.mark.slow
def test_a_bf16_trainer_holds_the_rounded_values(pair):
    quantized, plain = (
        snapshot(start_policy(configure(each, {"model.dtype": "bfloat16"}))) for each in (pair.quantized, pair.plain)
    )
    assert_same_weights(quantized, plain)


@pytest.mark.slow
def test_an_evaluation_gives_the_plain_models_responses(pair, settings, tmp_path):
    common = [f"data.eval={settings['data.train']}", f"reward.name={settings['reward.name']}", "reward.workers=1"]
    common += ["rollout.max_new_tokens=4", "evaluation.max_prompts=3", f"trainer.output_dir={tmp_path}/run"]
    for folder in (pair.quantized, pair.plain):
        assert command("eval", folder, *common).returncode == 0
    first, second = sorted(tmp_path.glob("run/eval/*/responses.jsonl"))
    assert first.read_text() == second.read_text()


def test_mxfp4_is_what_transformers_loads(tiny_model, tmp_path):
    source = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_local_experts=4)
    write_mxfp4(source, tmp_path / "model")
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert_reads_as(tmp_path / "model", {name: each.float() for name, each in loaded.state_dict().items()})


@pytest.mark.parametrize(
    "form",
    [
        {"scale_type": torch.bfloat16},
        {"scale_type": torch.float8_e8m0fnu},
        {"scale_type": torch.uint8},
        {"block": (128, 128), "section": {"quant_method": "fp8"}},
        {"block": (None, None), "scale_name": "_scale", "section": {"quant_method": "fp8"}},
        {"block": (1, None), "scale_name": "_scale", "section": compressed("channel")},
        {"block": (None, None), "scale_name": "_scale", "section": compressed("tensor")},
        {"scale_name": "_scale", "section": compressed("block", block_structure=BLOCK)},
    ],
    ids=["bf16", "ue8m0", "ue8m0 in bytes", "unstated blocks", "unstated whole", "channel", "tensor", "block"],
)
def test_forms_of_scales(tiny_model, tmp_path, monkeypatch, form):
    monkeypatch.setattr("moe.dequantize._CACHED_VALUES", 1000)
    meant = write_fp8(tiny_model("llama", intermediate_size=136, num_hidden_layers=1), tmp_path / "model", **form)
    assert_reads_as(tmp_path / "model", meant)


def test_a_scale_may_be_a_number_and_those_of_activations_are_not_used(tiny_model, tmp_path):
    meant = write_fp8(tiny_model("llama"), tmp_path / "first", (None, None), section={"quant_method": "fp8"})
    tensors = stored_tensors(tmp_path / "first")
    tensors[f"{UP}_scale_inv"] = tensors[f"{UP}_scale_inv"].squeeze()
    tensors |= {UP.replace("weight", name): torch.tensor(3.0) for name in ("input_scale", "activation_scale")}
    assert_reads_as(rewritten(tmp_path / "first", tmp_path / "second", tensors), meant)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fused_experts_that_transformers_quantises(tiny_model, tmp_path, scale_fmt):
    """One block lies across the border between the gate and the up projection."""
    source = tiny_model("qwen3_moe", moe_intermediate_size=24)
    section = FineGrainedFP8Config(weight_block_size=(16, 8), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=section)
    fused = AutoModelForCausalLM.from_pretrained(source).state_dict()
    experts = {name: each for name, each in fused.items() if ".experts." in name}
    stored = fused | Fp8Quantize(quantizer).convert(experts)
    folder = rewritten(source, tmp_path / "quantized", stored, quantization_config=section.to_dict())
    for name in experts:
        fused[name] = Fp8Dequantize(quantizer)._dequantize_one(stored[name], stored[f"{name}_scale_inv"], torch.float32)
    plain = WeightReader(open_model(rewritten(source, tmp_path / "plain", fused)))
    assert_reads_as(folder, {name: plain.whole(name) for name in stored_tensors(source)})


def test_experts_that_were_fused_after_quantising_keep_their_own_blocks(tiny_model, tmp_path):
    meant = write_fp8(tiny_model("qwen3_moe"), tmp_path / "apart")
    tensors = stored_tensors(tmp_path / "apart")
    for module in ("model.layers.0.mlp.experts", "model.layers.2.mlp.experts"):
        for suffix in ("", "_scale_inv"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{module}.{expert}.{kind}_proj.weight{suffix}") for expert in range(12)])
                for kind in ("gate", "up", "down")
            )
            tensors |= {f"{module}.gate_up_proj{suffix}": torch.cat([gate, up], 1), f"{module}.down_proj{suffix}": down}
    folder = rewritten(tmp_path / "apart", tmp_path / "fused", tensors)
    assert_reads_as(folder, meant)
    piece = WeightReader(open_model(folder)).read(Part("expert_up", 2, 7), slice(3, 13), slice(19, 41))
    assert torch.equal(piece, meant["model.layers.2.mlp.experts.7.up_proj.weight"][3:13, 19:41])


def test_qwen_3_5_has_one_tensor_for_each_expert_in_fp8(tiny_model, tmp_path):
    source = tiny_model("qwen3_5_moe", vision=True)
    meant = write_fp8(source, tmp_path / "quantized")
    assert "model.language_model.layers.0.mlp.experts.0.up_proj.weight_scale_inv" in stored_tensors(
        tmp_path / "quantized"
    )
    assert command("export", tmp_path / "quantized", tmp_path / "out").returncode == 0
    plain = rewritten(source, tmp_path / "plain", meant)
    assert_same_weights(load_reference(tmp_path / "out").weights, load_reference(plain).weights)


@pytest.mark.parametrize("in_text_config", [False, True])
def test_no_written_config_is_quantised(tiny_model, tmp_path, in_text_config):
    source = tiny_model("gemma3", vision=True)
    meant = write_fp8(source, tmp_path / "first")
    config = config_of(tmp_path / "first")
    if in_text_config:
        config["text_config"]["quantization_config"] = config["quantization_config"]
        config["quantization_config"] = None
    folder = rewritten(tmp_path / "first", tmp_path / "second", stored_tensors(tmp_path / "first"), **config)
    write_model(tmp_path / "synced", [list(meant.items())], config, torch.bfloat16, folder)
    write_candidate(str(folder), tmp_path / "chosen")
    for written in ("synced", "chosen"):
        assert "quantization_config" not in (tmp_path / written / "config.json").read_text()
    assert config_of(tmp_path / "synced")["text_config"]["dtype"] == "bfloat16"
    assert not any(name.endswith("_scale_inv") for name in stored_tensors(tmp_path / "chosen"))


def test_upcycling_gives_what_the_plain_model_gives(tiny_model, tmp_path):
    tensors = {name: each.bfloat16() for name, each in stored_tensors(tiny_model("qwen2")).items()}
    source = rewritten(tiny_model("qwen2"), tmp_path / "bf16", tensors)
    meant = write_fp8(source, tmp_path / "quantized")
    rewritten(source, tmp_path / "plain", {name: each.bfloat16() for name, each in meant.items()})
    for name in ("quantized", "plain"):
        assert command("upcycle", tmp_path / name, tmp_path / f"{name}-moe").returncode == 0
    assert_same_weights(stored_tensors(tmp_path / "quantized-moe"), stored_tensors(tmp_path / "plain-moe"))
    assert config_of(tmp_path / "quantized-moe") == config_of(tmp_path / "plain-moe")


def test_a_dequantised_model_may_have_kept_its_quantization_config(tiny_model, tmp_path):
    tensors = stored_tensors(tiny_model("llama"))
    folder = rewritten(tiny_model("llama"), tmp_path / "model", tensors, quantization_config={"quant_method": "fp8"})
    assert_reads_as(folder, tensors)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "has quant_method 'awq'"),
        ({"quant_method": "bitsandbytes"}, "has quant_method 'bitsandbytes'"),
        ("fp8", "has no quant_method"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "has weight_block_size.1 = 0"),
        (compressed("channel", type="int"), "has config_groups.group_0.weights.type = 'int'"),
        (compressed("tensor_group", num_bits=4), "weights.num_bits = 4"),
        (compressed("channel", symmetric=False), "weights.symmetric = False"),
        (compressed("channel") | {"transform_config": {"config_groups": {}}}, "has transform_config"),
        ({"quant_method": "compressed-tensors"}, "has no config_groups"),
    ],
)
def test_other_methods_are_refused_with_the_way_round(tiny_model, section, message):
    with pytest.raises(ModelError, match=f"{message}.*Use the model's unquantised release"):
        read_config(config_of(tiny_model("llama")) | {"quantization_config": section}, "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale_inv": None}, f"{UP} is quantised, but its scales are missing"),
        ({f"{UP}_scale_inv": torch.ones(3, 7)}, r"have shape \(3, 7\), but config.json implies \(7, 3\)"),
        ({f"{UP}_scale_inv": torch.ones(7, 3).int()}, f"scales of {UP} are stored as I32"),
        ({UP: torch.ones(64, 48)}, f"no place for: {UP}_scale_inv"),
        ({UP: torch.ones(64).to(torch.float8_e4m3fn)}, f"{UP} is stored as FP8, but is not a matrix"),
        ({"quantization_config": None}, "stored as FP8, but config.json has no quantization_config"),
    ],
)
def test_fp8_tensors_that_do_not_fit_are_named(tiny_model, tmp_path, changes, message):
    tensors = stored_tensors(tiny_model("llama"))
    tensors[UP], tensors[f"{UP}_scale_inv"], _ = quantized_blocks(tensors[UP], BLOCK)
    section = changes.get("quantization_config", {"quant_method": "fp8", "weight_block_size": BLOCK})
    tensors = {name: each for name, each in (tensors | changes).items() if each is not None}
    with pytest.raises(ModelError, match=message):
        WeightReader(open_model(rewritten(tiny_model("llama"), tmp_path / "out", tensors, quantization_config=section)))


def test_mxfp4_scales_that_do_not_fit_are_named(tiny_model, tmp_path):
    source = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_local_experts=4)
    write_mxfp4(source, tmp_path / "first")
    tensors = stored_tensors(tmp_path / "first")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    folder = rewritten(tmp_path / "first", tmp_path / "second", tensors | {name: tensors[name].mT})
    with pytest.raises(ModelError, match=r"down_proj has blocks of U8 \(4, 64, 3, 16\) and scales of U8 \(4, 3, 64\)"):
        WeightReader(open_model(folder))
