"""Reading, writing and upcycling Hugging Face folders."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from moe.errors import InputError
from moe.families import read_config
from moe.opening import open_model
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling, write_upcycled
from moe.weights import Part
from moe.writer import write_model
from tests.support import tiny
from tests.support.harness import assert_same_weights, command
from tests.support.references import load_reference, stored_tensors

IDS = torch.arange(3, 900, 11)


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "llama")


def change_tensors(folder, changes):
    tensors = {name: each.clone() for name, each in (stored_tensors(folder) | changes).items() if each is not None}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "missing tensors: model.norm.weight"),
        (
            {"model.layers.3.mlp.up_proj.weight": torch.ones(1)},
            "no place for: model.layers.3.mlp.up_proj.weight; num_hidden_layers or",
        ),
        ({"lm_head.weight": torch.ones(1003, 48)}, "no place for: lm_head.weight"),
        (
            {"model.norm.weight": torch.ones(47)},
            r"model.norm.weight has shape \(47,\), but config.json implies \(48,\)",
        ),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "model.norm.weight is stored as I8"),
    ],
)
def test_tensors_that_do_not_fit_are_named(llama, changes, message):
    change_tensors(llama, changes)
    with pytest.raises(InputError, match=message):
        WeightReader(open_model(llama))


def test_redundant_tensors_are_accepted(llama):
    embedding = stored_tensors(llama)["model.embed_tokens.weight"].clone()
    change_tensors(llama, {"lm_head.weight": embedding, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert torch.equal(WeightReader(open_model(llama)).read(Part("embedding")), embedding)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v3", {"n_shared_experts": 0}), ("qwen2_moe", {"shared_expert_intermediate_size": 0})],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_the_empty_matrices_of_an_absent_shared_expert_are_accepted(tiny_model, tmp_path, family, changes):
    folder = tiny_model(family, **changes)
    assert any(not tensor.numel() for tensor in stored_tensors(folder).values())
    assert command("export", folder, tmp_path / "out").returncode == 0
    assert torch.equal(load_reference(tmp_path / "out")(IDS)[0], load_reference(folder)(IDS)[0])


def test_a_cut_file_is_named(llama):
    file = llama / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors, which may be missing or cut short"):
        WeightReader(open_model(llama))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported. Supported: BailingMoeFor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"attention_bias": True}, r"attention_bias is True \(only False is implemented\)"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "scale": 2}}, "scale is not implemented"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config has no quant_method"),
        ("llama", {"architectures": None}, "To add another, see docs/models.md#adding-a-family"),
        ("ling_lite", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 3}, "needs use_sliding_window"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer_types has 'linear_attention'"),
        ("gpt_oss", {"layer_types": ["sliding_attention"]}, "layer_types has 1 entries for 3 layers"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias is False"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v2", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 entries"),
        ("qwen3_next", {"linear_num_value_heads": 6}, "6 linear value heads do not divide"),
        ("qwen3_moe", {"num_experts_per_tok": 13}, "needs 13 experts"),
        ("ling_lite", {"norm_softmax": True}, "norm_softmax is True"),
        ("ling_lite", {"use_qk_norm": True}, "use_qk_norm is True"),
        ("ling_lite", {"routed_scaling_factor": 2.5}, "routed_scaling_factor is 2.5"),
        ("ling_lite", {"rotary_dim": 8}, "rotary_dim is 8, but partial_rotary_factor gives 16"),
        ("ling_2", {"n_group": 12, "topk_group": 4}, "n_group must be at most half"),
        ("ling_2", {"n_group": 5}, "cannot form 5 equal groups"),
    ],
)
def test_config_fields_that_would_change_the_maths_are_refused(tiny_model, family, changes, message):
    with pytest.raises(InputError, match=message):
        read_config(open_model(tiny_model(family)).config | changes, "model")


def test_ling_lite_has_its_published_parameter_count():
    shape = {"num_hidden_layers": 28, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
    experts = {"num_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "use_qkv_bias": False}
    config = tiny.FAMILIES["ling_lite"] | shape | experts | {"vocab_size": 126_464, "max_position_embeddings": 32_768}
    assert sum(stored.size for stored in read_config(config, "Ling-lite")[1].values()) == 16_801_974_272


def test_sharded_export_opens_in_transformers_and_keeps_the_other_files(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("moe.writer.SHARD_BYTES", 100_000)
    (llama / "modeling_custom.py").write_text("# remote code")
    tensors, model, target = stored_tensors(llama), open_model(llama), tmp_path / "out"
    write_model(target, ([entry] for entry in tensors.items()), model.config, torch.float32, llama)
    assert len(list(target.glob("model-*-of-*.safetensors"))) > 2
    assert_same_weights(load_reference(target).weights, load_reference(llama).weights)
    assert torch.equal(WeightReader(open_model(target)).read(Part("final_norm")), tensors["model.norm.weight"])
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json", "modeling_custom.py"):
        assert (target / name).read_bytes() == (llama / name).read_bytes()


def test_an_interrupted_export_leaves_nothing(llama, tmp_path):
    def failing():
        yield [("a", torch.ones(3))]
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_model(tmp_path / "out", failing(), {}, torch.float32, llama)
    assert list(tmp_path.iterdir()) == [llama]


@pytest.mark.parametrize(("family", "width"), [("llama", None), ("qwen2", 8), ("llama", 32)])
def test_upcycling_keeps_the_function(tmp_path, family, width):
    folder = tiny.write_model(tmp_path, family, rope_parameters={"rope_type": "default", "rope_theta": 7000.0})
    dense = open_model(folder)
    write_upcycled(dense, plan_upcycling(dense, tmp_path / "moe", experts=5, top_k=3, expert_width=width), seed=0)
    logits, routing = load_reference(tmp_path / "moe")(IDS)
    torch.testing.assert_close(logits, load_reference(folder)(IDS)[0], atol=2e-5, rtol=0)
    assert routing[0][2].unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("family", ["llama", "qwen2", "llama_linear_rope"])
def test_upcycling_keeps_rope_scaling(tiny_model, tmp_path, family):
    dense = open_model(tiny_model(family))
    moe = plan_upcycling(dense, tmp_path, experts=4, top_k=2)
    ropes = [[spec.attention.rope.model_dump() for spec in each.architecture.layer_specs] for each in (moe, dense)]
    assert ropes[0] == ropes[1]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_moe", {}, "already has experts"),
        ("qwen3", {}, "normalises queries and keys"),
        ("mistral", {}, "has a sliding window"),
        ("gemma2", {}, "cannot be upcycled"),
        ("llama", {"top_k": 5}, "top_k is 5"),
        ("llama", {"expert_width": 24}, r"24 does not divide the MLP's 64. Try one of \[4, 8, 16, 32, 64\]"),
    ],
)
def test_impossible_upcycling_is_refused(tiny_model, tmp_path, family, options, message):
    with pytest.raises(InputError, match=message):
        plan_upcycling(open_model(tiny_model(family)), tmp_path, **{"experts": 4, "top_k": 2} | options)


@pytest.mark.long
def test_the_upcycle_command_writes_once_and_never_overwrites(llama, tmp_path):
    assert command("upcycle", llama, tmp_path / "moe", "--experts", 6).returncode == 0
    again = command("upcycle", llama, tmp_path / "moe")
    assert (again.returncode, "already exists" in again.stderr) == (2, True)
    assert open_model(tmp_path / "moe").architecture.experts.count == 6
