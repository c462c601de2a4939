"""PEFT adapters as people have them: what they compute once merged, and what is refused."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from moe.errors import InputError
from moe.lora import adaptable_tensors
from moe.opening import open_model
from moe.peft_format import new_adapter, write_adapter
from moe.peft_reader import PeftReader, merge_adapter, source_fingerprint
from tests.support.harness import assert_same_weights, command
from tests.support.peft_reference import WEIGHTS, changed_copy, logits_of, save_peft_adapter, with_peft
from tests.support.references import load_reference, stored_tensors

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MADE_BY_PEFT = {
    "subset in bf16": ("llama", {"target_modules": ["q_proj", "v_proj"], "dtype": torch.bfloat16, "lora_dropout": 0.1}),
    "usual list": ("qwen3_moe", {"target_modules": USUAL}),
    "one layer, rsLoRA": ("llama", {"target_modules": USUAL, "layers_to_transform": [1], "use_rslora": True}),
    "patterns": ("llama", {"target_modules": USUAL, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"0.mlp.*": 9}}),
    "transposed experts": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "only gate_up_proj": ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "only down_proj": ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "all linear, latent": ("deepseek_v3", {"target_modules": "all-linear"}),
    "all linear, hybrid": ("qwen3_next", {"target_modules": "all-linear"}),
}


def merged_by_us(adapter, folder, target):
    result = command("export", adapter, target, "--base", folder)
    assert result.returncode == 0, result.stderr
    return target


def assert_computes_as_in_peft(adapter, folder, scratch):
    """Both once it is merged, and once it has been read and written again."""
    expected = logits_of(with_peft(folder, adapter))
    assert (expected - logits_of(load_reference(folder))).abs().max() > 0.05
    merged = load_reference(merged_by_us(adapter, folder, scratch / "merged"))
    torch.testing.assert_close(logits_of(merged), expected, atol=1e-4, rtol=0)
    reader = PeftReader(str(adapter), open_model(folder))
    write_adapter(scratch / "again", reader.adapter, reader.read_factor, str(folder))
    assert torch.equal(logits_of(with_peft(folder, scratch / "again")), expected)


@pytest.mark.parametrize("name", MADE_BY_PEFT)
def test_an_adapter_that_peft_made(tiny_model, tmp_path, name):
    family, settings = MADE_BY_PEFT[name]
    folder = tiny_model(family, num_hidden_layers=2)
    assert_computes_as_in_peft(save_peft_adapter(tmp_path / "peft", folder, **settings), folder, tmp_path)


@pytest.mark.parametrize(
    ("family", "vision"), [("qwen3_moe", False), ("gpt_oss", False), ("gemma3", True), ("qwen3_5_moe", True)]
)
def test_peft_merges_our_adapter_as_we_do(tiny_model, tmp_path, family, vision):
    folder = tiny_model(family, num_hidden_layers=2, **{"vision": True} if vision else {})
    model = open_model(folder)
    adapter = new_adapter(model, adaptable_tensors(model), rank=3, alpha=5)
    torch.manual_seed(0)
    factors = {part: 0.1 * torch.randn(shape) for part, shape in adapter.shapes.items()}
    write_adapter(tmp_path / "adapter", adapter, factors.__getitem__, str(folder))
    if family == "qwen3_5_moe":  # The class for causal language models would drop the tower, and rename the layers.
        whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        loaded = peft.PeftModel.from_pretrained(whole, tmp_path / "adapter")
    else:
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    theirs = loaded.merge_and_unload()
    ours = type(theirs).from_pretrained(merged_by_us(tmp_path / "adapter", folder, tmp_path / "merged"))
    assert_same_weights(ours.state_dict(), theirs.state_dict(), 1e-6)


def per_expert_adapter(folder, target, modules):
    """As peft saved it with transformers 4, where each expert had its own linear layers."""
    torch.manual_seed(0)
    tensors = {}
    for name, weight in stored_tensors(folder).items():
        if name.split(".")[-2] in modules:
            stem = "base_model.model." + name.removesuffix(".weight")
            tensors[stem + ".lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[stem + ".lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    target.mkdir()
    save_file(tensors, target / WEIGHTS)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": modules}
    (target / "adapter_config.json").write_text(json.dumps(settings))
    return target


@pytest.mark.parametrize(("family", "modules"), [("qwen3_moe", USUAL), ("mixtral", ["q_proj", "w1", "w2", "w3"])])
def test_an_adapter_with_a_module_for_each_expert(tiny_model, tmp_path, family, modules):
    folder = tiny_model(family, num_hidden_layers=2)
    assert_computes_as_in_peft(per_expert_adapter(folder, tmp_path / "peft", modules), folder, tmp_path)


@pytest.mark.parametrize("width", [16, 24], ids=["oblong", "square"])
def test_an_older_peft_took_experts_for_transposed(tiny_model, tmp_path, monkeypatch, width):
    folder = tiny_model("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=width)
    experts = type(load_reference(folder).model.model.layers[0].mlp.experts)
    with monkeypatch.context() as older:  # peft then does as it did before 0.19.1.
        older.setattr(experts, "is_transposed", property(lambda _: True, lambda *_: None), raising=False)
        adapter = save_peft_adapter(tmp_path / "peft", folder, target_modules=[], target_parameters=EXPERTS)
        expected = with_peft(folder, adapter).model.merge_and_unload().state_dict()
    adapter = changed_copy(adapter, tmp_path / "older", {"peft_version": "0.18.1"})
    merged = load_reference(merged_by_us(adapter, folder, tmp_path / "merged"))
    assert_same_weights(merged.model.state_dict(), expected, 1e-6)


def test_a_vision_towers_factors_are_left_out_only_if_they_change_nothing(tiny_model, tmp_path):
    folder = tiny_model("gemma3", vision=True, num_hidden_layers=2)
    adapter = save_peft_adapter(tmp_path / "peft", folder, target_modules=["q_proj"])
    with pytest.raises(InputError, match=r"adapts model\.vision_tower"):
        PeftReader(str(adapter), open_model(folder))

    def on_text_alone(tensors):
        return {name: each * ("vision" not in name or "lora_A" in name) for name, each in tensors.items()}

    adapter = changed_copy(adapter, tmp_path / "text", tensors=on_text_alone)
    assert len(PeftReader(str(adapter), open_model(folder)).adapter.idle_modules) == 1
    merged = load_reference(merged_by_us(adapter, folder, tmp_path / "merged"))
    torch.testing.assert_close(logits_of(merged), logits_of(with_peft(folder, adapter)), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tiny_model):
    return tiny_model("llama_linear_rope", num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    return save_peft_adapter(tmp_path_factory.mktemp("peft"), llama, target_modules=["q_proj"])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"modules_to_save": ["norm"]}, r"modules_to_save is \['norm'\]"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "no A or B of a linear layer: .*embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(llama, tmp_path, settings, message):
    adapter = save_peft_adapter(tmp_path, llama, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(InputError, match=message):
        PeftReader(str(adapter), open_model(llama))


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"peft_type": "IA3"}, dict, "peft_type is 'IA3'"),
        ({"r": 4}, dict, r"q_proj.weight have the shapes \(\(3, 48\), \(64, 3\)\)"),
        ({"rank_pattern": {"(": 2}}, dict, "rank_pattern is"),
        ({}, lambda tensors: tensors | {"score.weight": torch.ones(1)}, "score.weight"),
        ({}, lambda tensors: dict(list(tensors.items())[1:]), "without its other factor"),
        ({}, lambda tensors: {name.replace("s.1", "s.7"): each for name, each in tensors.items()}, "layers.7"),
        ({}, lambda tensors: {name: each / 0 for name, each in tensors.items()}, "not finite"),
        ({}, lambda tensors: {}, "has no tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llama, plain, tmp_path, settings, change, message):
    changed = str(changed_copy(plain, tmp_path / "changed", settings, change))
    with pytest.raises(InputError, match=message):
        source_fingerprint(PeftReader(changed, open_model(llama)).adapter)
    with pytest.raises(InputError, match=message):
        merge_adapter(changed, open_model(llama), tmp_path / "merged")


def test_a_folder_that_is_no_whole_adapter_is_explained(llama, plain, tmp_path):
    model = open_model(llama)
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    with pytest.raises(InputError, match=f"These folders have one: {adapter}"):
        PeftReader(str(tmp_path), model)
    with pytest.raises(InputError, match=f"Write model.path={llama} model.lora.path={adapter}"):
        open_model(adapter)
    (adapter / WEIGHTS).write_bytes((plain / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        PeftReader(str(adapter), model)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="load it with PEFT and save it again"):
        PeftReader(str(adapter), model)
