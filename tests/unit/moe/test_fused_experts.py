"""Models that transformers saved with `save_original_format=False`."""

import shutil

import pytest
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from megatron_rl.runtime.hardware import Hardware
from megatron_rl.trainer.inputs import open_inputs
from moe.errors import ModelError
from moe.opening import open_model
from moe.reader import WeightReader
from moe.weights import Part
from rollout.sglang.model import reads_weight_files
from tests.support import tiny
from tests.support.harness import assert_same_weights, command, configure, snapshot, start_policy
from tests.support.references import stored_tensors


@pytest.fixture(scope="module", params=["qwen3_moe_all_routed", "granite_moe"])
def original(request, tiny_model):
    return tiny_model(request.param, head_dim=12)


@pytest.fixture(scope="module")
def fused(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    model = AutoModelForCausalLM.from_pretrained(original)
    model.save_pretrained(folder, save_original_format=False, max_shard_size="200KB")
    tiny.write_tokenizer(folder)
    assert any(name.endswith("experts.gate_up_proj") for name in stored_tensors(folder))
    return folder


def test_the_trainer_loads_the_same_weights(original, fused):
    assert_same_weights(snapshot(start_policy(configure(fused))), stored_tensors(original))
    assert WeightReader(open_model(fused)).fingerprint() == WeightReader(open_model(original)).fingerprint()


def test_a_slice_asks_the_file_for_its_own_values_only(fused):
    class Counting:
        def __init__(self, stored):
            self.stored = stored

        def __getitem__(self, index):
            sizes.append(self.stored[index].numel())
            return self.stored[index]

    sizes = []
    reader = WeightReader(open_model(fused))
    reader._stored = {name: Counting(stored) for name, stored in reader._stored.items()}
    reader.read(Part("expert_up", 1, 7), rows=slice(4, 8))
    reader.read(Part("expert_down", 1, 7), columns=slice(4, 8))
    assert sizes == [4 * 48, 48 * 4]


def test_export_gives_the_original_tensors(original, fused, tmp_path):
    assert command("export", fused, tmp_path / "out").returncode == 0
    assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(original))


def test_sglang_does_not_start_on_fused_files_and_no_copy_is_made(original, fused, settings):
    assert [reads_weight_files(open_model(each)) for each in (original, fused)] == [True, False]
    config = configure(fused, settings | {"rollout.engine": "sglang"})
    served = open_inputs(config, Hardware.assumed(on_gpu=False), 1).write_starting_model(resumes=False).model
    assert served.path == fused


def test_a_transposed_tensor_is_named(fused, tmp_path):
    tensors = stored_tensors(fused)
    name = min(name for name in tensors if name.endswith("experts.down_proj"))
    save_file(tensors | {name: tensors[name].mT.contiguous()}, tmp_path / "model.safetensors")
    shutil.copy(fused / "config.json", tmp_path)
    with pytest.raises(ModelError, match=r"down_proj has shape \(12, 16, 48\), but config.json implies \(12, 48, 16\)"):
        WeightReader(open_model(tmp_path))


def test_an_evaluation_gives_the_same_responses(original, fused, settings, tmp_path):
    common = [f"data.eval={settings['data.train']}", f"reward.name={settings['reward.name']}", "reward.workers=1"]
    common += ["rollout.max_new_tokens=4", "evaluation.max_prompts=3", f"trainer.output_dir={tmp_path}/run"]
    for folder in (original, fused):
        assert command("eval", folder, *common).returncode == 0
    first, second = sorted(tmp_path.glob("run/eval/*/responses.jsonl"))
    assert first.read_text() == second.read_text()
