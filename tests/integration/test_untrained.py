"""Vision towers and multi-token prediction layers are not trained, and reach every export."""

import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_rl.trainer.job import train
from moe.errors import ModelError
from moe.opening import open_model
from moe.reader import WeightReader
from tests.support import tiny
from tests.support.harness import assert_same_weights, command, configure, snapshot, start_policy, write_rows
from tests.support.published import config_of, rewritten, with_prediction_layer, write_fp8
from tests.support.references import stored_tensors

LAYER = "model.layers.3."
COPIES = {
    LAYER + "embed_tokens.weight": "model.embed_tokens.weight",
    LAYER + "shared_head.head.weight": "lm_head.weight",
}
REMOTE_CODE = """
from transformers import DeepseekV3ForCausalLM

class OwnModel(DeepseekV3ForCausalLM):
    pass
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def replaying(folder):
    """Settings for a run that needs no engine and no grader."""
    rows = [{"group": 0, "prompt_ids": [1, 6], "response_ids": [9 + n, 20, 2], "reward": n % 2} for n in range(4)]
    replay = {"engine": "replay", "replay_path": str(write_rows(folder / "replay.jsonl", rows))}
    return {"rollout": replay, "optimizer.lr": 0.01, "trainer.save_every": 1, "trainer.output_dir": folder / "run"}


def write_deepseek(source, folder):
    """As DeepSeek-V3 is published: in FP8, with a prediction layer and its own code. Returns it and its tensors."""
    meant = write_fp8(with_prediction_layer(source, folder / "plain"), folder / "fp8")
    auto_map = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    model = rewritten(folder / "fp8", folder / "model", stored_tensors(folder / "fp8"), auto_map=auto_map)
    (model / "modeling_own.py").write_text(REMOTE_CODE)
    stored = stored_tensors(model)
    quantized = [name for name in meant if name.startswith(LAYER) and f"{name}_scale_inv" in stored]
    return model, meant | {name: meant[name].bfloat16() for name in quantized}


def assert_carried(exported, original):
    """The prediction layer is the original's, but for its copies of the embedding and the head, which were trained."""
    tensors = stored_tensors(exported)
    assert tensors.keys() == original.keys()
    carried = [name for name in original if name.startswith(LAYER) and name not in COPIES]
    assert_same_weights({name: tensors[name] for name in carried}, {name: original[name] for name in carried})
    for copy, name in COPIES.items():
        assert torch.equal(tensors[copy], tensors[name])
        assert not torch.equal(tensors[copy], original[copy].to(tensors[copy].dtype))
    assert "quantization_config" not in config_of(exported)


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """A run of two steps, whose starting model is gone."""
    folder = tmp_path_factory.mktemp("finished")
    model, original = write_deepseek(tiny_model("deepseek_v3"), folder)
    train(configure(model, replaying(folder)))
    shutil.rmtree(model)
    return SimpleNamespace(path=folder / "run", original=original)


def test_the_final_model_has_the_layer_and_opens_with_its_own_code(finished, tmp_path, monkeypatch):
    assert_carried(finished.path / "hf", finished.original)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(finished.path / "hf", trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel"
    assert torch.equal(loaded.lm_head.weight, stored_tensors(finished.path / "hf")["lm_head.weight"])


def test_a_checkpoint_exports_on_its_own(finished, tmp_path):
    checkpoint = shutil.copytree(finished.path / "checkpoints/step_000002", tmp_path / "checkpoint")
    assert command("export", checkpoint, tmp_path / "out").returncode == 0
    assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(finished.path / "hf"))
    assert config_of(tmp_path / "out") == config_of(finished.path / "hf")
    assert "quantization_config" not in config_of(checkpoint / "model")
    assert (tmp_path / "out/modeling_own.py").read_text() == REMOTE_CODE


def test_checkpoints_share_one_file_without_the_copies(finished):
    first, second = finished.path.glob("checkpoints/*/untrained/model.safetensors")
    assert first.samefile(second)
    assert first.stat().st_mode == (finished.path / "config.yaml").stat().st_mode
    assert stored_tensors(first.parent).keys() == {name for name in finished.original if LAYER in name} - COPIES.keys()


def test_a_branch_carries_the_layer_on(finished, tmp_path):
    train(configure(finished.path / "checkpoints/step_000001", replaying(tmp_path) | {"trainer.steps": 1}))
    assert_carried(tmp_path / "run/hf", finished.original)
    assert command("export", tmp_path / "run", tmp_path / "out", "--dtype", "bfloat16").returncode == 0
    assert_carried(tmp_path / "out", finished.original)


def test_damage_to_the_shared_file_stops_an_export_but_not_a_resumed_run(tiny_model, tmp_path, caplog):
    model, original = write_deepseek(tiny_model("deepseek_v3"), tmp_path)
    with caplog.at_level(logging.INFO):
        train(configure(model, replaying(tmp_path) | {"trainer.steps": 1}))
    assert caplog.text.count("Not trained, and carried into the export: model.layers.3 (0M parameters)") == 1
    assert caplog.text.count("The FP8 weights are trained and saved as float32") == 1
    file = tmp_path / "run/checkpoints/step_000001/untrained/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    refusal = command("export", tmp_path / "run", tmp_path / "out")
    assert (refusal.returncode, "model.safetensors fails its checksum" in refusal.stderr) == (2, True)
    train(configure(model, replaying(tmp_path)))
    assert command("export", tmp_path / "run", tmp_path / "out").returncode == 0
    for exported in (tmp_path / "run/hf", tmp_path / "out"):
        assert_carried(exported, original)


@pytest.mark.slow
def test_stages_a_selection_and_the_best_checkpoint_carry_the_layer(tiny_model, settings, tmp_path):
    model, original = write_deepseek(tiny_model("deepseek_v3"), tmp_path)
    stages = [{"name": "first"}, {"name": "choose", "select": {"responses": 4}}, {"name": "last"}]
    evaluation = {"data.eval": settings["data.train"], "evaluation.max_prompts": 2, "trainer.keep_best": True}
    train(configure(model, settings | evaluation | {"optimizer.lr": 0.01, "stages": stages}))
    assert command("export", tmp_path / "run", tmp_path / "best", "--best").returncode == 0
    for exported in (tmp_path / "run/hf", tmp_path / "best", *tmp_path.glob("run/stages/*/hf")):
        assert_carried(exported, original)


@pytest.mark.parametrize("family", ["glm4_moe", slow("glm4_moe_lite"), "ling_2", "qwen3_next", slow("qwen3_5_moe")])
def test_a_prediction_layer_changes_nothing_but_the_export(tiny_model, tmp_path, family):
    source = tiny_model(family)
    model = with_prediction_layer(source, tmp_path / "model")
    assert WeightReader(open_model(model)).fingerprint() == WeightReader(open_model(source)).fingerprint()
    policy = start_policy(configure(model))
    assert_same_weights(snapshot(policy), stored_tensors(source))
    policy.export(tmp_path / "hf")
    assert_same_weights(stored_tensors(tmp_path / "hf"), stored_tensors(model))


def test_an_embedding_of_the_layers_own_is_kept(tiny_model, tmp_path):
    model = with_prediction_layer(tiny_model("glm4_moe"), tmp_path / "shared")
    own = {LAYER + "embed_tokens.weight": torch.ones(1003, 48)}
    folder = rewritten(model, tmp_path / "own", stored_tensors(model) | own)
    assert command("export", folder, tmp_path / "out", "--dtype", "bfloat16").returncode == 0
    exported = stored_tensors(tmp_path / "out")
    assert_same_weights({name: exported[name] for name in own}, own)
    assert exported[LAYER + "shared_head.head.weight"].dtype == torch.bfloat16


def test_a_layer_that_the_config_does_not_declare_is_refused(tiny_model, tmp_path):
    model = with_prediction_layer(tiny_model("glm4_moe"), tmp_path / "declared")
    with pytest.raises(ModelError, match=f"no place for: {LAYER}"):
        WeightReader(open_model(rewritten(model, tmp_path / "not", stored_tensors(model), num_nextn_predict_layers=0)))


def test_a_declared_layer_may_be_absent(tiny_model, tmp_path):
    source = tiny_model("ling_2", num_nextn_predict_layers=1)
    assert command("export", source, tmp_path / "out").returncode == 0
    assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(source))


@pytest.mark.parametrize("family", ["gemma3", slow("qwen3_5"), "qwen3_5_moe"])
def test_a_multimodal_model_trains_its_text_model_and_keeps_its_tower(tiny_model, tmp_path, family):
    """The source is in bf16, so an export in fp32 must say so in each section of its config that transformers reads."""
    model = tmp_path / "model"
    before = AutoModelForImageTextToText.from_pretrained(tiny_model(family, vision=True), dtype=torch.bfloat16)
    before.save_pretrained(model)
    tiny.write_tokenizer(model)
    processor_files = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
    for name in processor_files:
        (model / name).write_text('{"do_resize": true}')
    train(configure(model, replaying(tmp_path) | {"trainer.steps": 1}))
    exported = tmp_path / "run/hf"
    assert all((exported / name).read_bytes() == (model / name).read_bytes() for name in processor_files)

    whole = AutoModelForImageTextToText.from_pretrained(exported)
    for name, tensor in whole.state_dict().items():
        is_unchanged = torch.equal(tensor, before.state_dict()[name].float())
        assert is_unchanged != name.startswith(("model.language_model.", "lm_head.")), name
    [sample] = tiny.random_samples(groups=1, group_size=1)
    ids = torch.tensor([[*sample.prompt_ids, *sample.response_ids[:-1]]]).long()
    logits = whole(ids).logits.detach()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(exported)(ids).logits, logits)
    expected = logits[0, len(sample.prompt_ids) - 1 :].log_softmax(-1)
    actual = start_policy(configure(tmp_path / "run/checkpoints/step_000001")).log_probs([sample])[0]
    np.testing.assert_allclose(actual, expected[range(len(actual)), sample.response_ids.tolist()], atol=1e-4, rtol=0)
