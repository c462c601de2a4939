"""Each form in which transformers saves a model, and the files of a repository on the hub."""

import json
import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from moe.errors import ModelError
from moe.opening import open_model
from moe.reader import WeightReader
from moe.weights import Part
from moe.writer import write_plain_copy
from tests.support.harness import assert_same_weights
from tests.support.published import config_of, rewritten, with_prediction_layer
from tests.support.references import stored_tensors

INDEX = "model.safetensors.index.json"
QUICK = ["mixtral", "deepseek_v3", "qwen3_5_moe"]
SLOW = ["qwen2_moe", "olmoe", "deepseek_v2", "glm4_moe", "glm4_moe_lite", "qwen3_next", "gpt_oss"]


def parts_in(folder):
    model = open_model(folder)
    reader = WeightReader(model)
    return {part: reader.read(part) for part in model.architecture.part_shapes()}


def saved_forms(auto, source, scratch):
    """Saves the model in both formats: as loaded from the published names, and as built from its config."""
    write_plain_copy(open_model(source), scratch / "published")
    loaded = auto.from_pretrained(scratch / "published")
    built = auto.from_config(loaded.config)
    built.load_state_dict(loaded.state_dict())
    for origin, model in {"loaded": loaded, "built": built}.items():
        for is_original in (True, False):
            model.save_pretrained(scratch / f"{origin}-{is_original}", save_original_format=is_original)
            yield scratch / f"{origin}-{is_original}"


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_each_form_has_the_same_weights(tiny_model, tmp_path, family):
    expected = parts_in(tiny_model(family))
    for folder in saved_forms(AutoModelForCausalLM, tiny_model(family), tmp_path):
        assert_same_weights(parts_in(folder), expected)


@pytest.mark.parametrize("auto", [AutoModelForImageTextToText, AutoModelForCausalLM])
@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow), "qwen3_5_moe"])
def test_each_form_of_a_multimodal_model_has_the_same_weights_and_exports_whole(tiny_model, tmp_path, family, auto):
    source = tiny_model(family, vision=True)
    expected = parts_in(source)
    weights = auto.from_pretrained(source).state_dict()
    for folder in saved_forms(auto, source, tmp_path):
        assert_same_weights(parts_in(folder), expected)
        write_plain_copy(open_model(folder), folder / "exported")
        assert_same_weights(auto.from_pretrained(folder / "exported").state_dict(), weights)


@pytest.mark.parametrize(
    ("family", "head"),
    [("gemma3", "language_model.lm_head.weight"), ("gemma3", "lm_head.weight"), ("qwen3_5", "lm_head.weight")],
)
def test_a_tied_head_may_be_stored_twice(tiny_model, tmp_path, family, head):
    source = tiny_model(family, vision=True)
    tensors = stored_tensors(source)
    [embedding] = [each for name, each in tensors.items() if name.endswith("embed_tokens.weight")]
    twice = rewritten(source, tmp_path / "twice", tensors | {head: embedding})
    assert torch.equal(WeightReader(open_model(twice)).read(Part("embedding")), embedding)
    with pytest.raises(ModelError, match=f"no place for: {head}"):
        WeightReader(open_model(rewritten(source, tmp_path / "other", tensors | {head: embedding + 1})))


def test_stop_tokens_are_found_in_the_text_config(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5", vision=True), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    assert "eos_token_id" not in config_of(folder)
    assert open_model(folder).stop_token_ids() == {2}


def shard(folder, file_of):
    """Splits model.safetensors into the files that `file_of` names for its tensors."""
    tensors = {name: each.clone() for name, each in stored_tensors(folder).items()}
    (folder / "model.safetensors").unlink()
    weight_map = {name: file_of(name) for name in tensors}
    for file in set(weight_map.values()):
        save_file({name: each for name, each in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    "main_file", ["model.safetensors-00001-of-00001.safetensors", "layers-0.safetensors", "model.safetensors"]
)
def test_a_hub_model_is_fetched_with_its_indexed_files_and_no_others(tiny_model, tmp_path, monkeypatch, main_file):
    repository = with_prediction_layer(tiny_model("glm4_moe"), tmp_path / "repository")
    tensors = {name: each.clone() for name, each in stored_tensors(repository).items()}
    shard(repository, lambda name: "mtp.safetensors" if ".layers.3." in name else main_file)
    wanted = ["tiktoken.model", "tekken.json", "tokenizer.model.v3", "preprocessor_config.json", "modeling_own.py"]
    unwanted = ["consolidated.safetensors", "original/model.safetensors", "metal/model.bin", "model-fp16.safetensors"]
    for name in wanted + unwanted:
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text("{}")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def snapshot_download(_, allow_patterns, **__):
        files = [str(path.relative_to(repository)) for path in repository.rglob("*") if path.is_file()]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository / name, snapshot / name)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    model = open_model("someone/model")
    assert not list(snapshot.glob("*.safetensors"))
    write_plain_copy(model, tmp_path / "out")
    assert_same_weights(stored_tensors(tmp_path / "out"), tensors)
    assert [name for name in wanted + unwanted if (snapshot / name).exists()] == wanted
    assert all((tmp_path / "out" / name).exists() for name in wanted)


@pytest.mark.parametrize("leftover", ['{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "{"])
def test_an_index_that_is_left_beside_a_single_file_is_ignored(tiny_model, tmp_path, leftover):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / INDEX).write_text(leftover)
    assert_same_weights(parts_in(folder), parts_in(tiny_model("llama")))


@pytest.mark.parametrize("index", [{}, {"weight_map": ["a"]}, {"weight_map": {"a": None}}])
def test_a_malformed_index_is_named(tiny_model, tmp_path, index):
    shutil.copy(tiny_model("llama") / "config.json", tmp_path)
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(ModelError, match=f"{INDEX} must have a weight_map"):
        WeightReader(open_model(tmp_path))
