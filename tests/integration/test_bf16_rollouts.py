"""`rollout.quantization=bf16`: the embedded engine keeps an fp32 model's matrices in bf16."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl.utils.errors import ConfigError
from moe.cpu_kernels import build
from moe.opening import open_model
from moe.precision import Precision
from rollout.embedded import Decoder, EmbeddedEngine
from tests.support.harness import configure
from tests.support.references import stored_tensors
from tests.support.rollout_gap import largest_gap

BF16 = {"rollout.quantization": "bf16"}


def rounded_model(folder, target):
    """A copy in which every matrix but the routers has been through bf16."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = stored_tensors(folder)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and not name.endswith(("mlp.gate.weight", "router.layer.weight")):
            tensors[name] = tensor.bfloat16().float()
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize(("family", "has_kernels"), [("qwen3_moe", True), ("granite_moe", True), ("qwen3_moe", False)])
def test_the_engine_samples_from_the_rounded_weights_of_each_step(
    family, has_kernels, tiny_model, trained, tmp_path, monkeypatch
):
    if not has_kernels:
        monkeypatch.setattr(build, "library", lambda: None)
    changes = BF16 | {"rollout.save": True, "optimizer.lr": 0.01}
    trained(changes | {"trainer.steps": 1, "trainer.output_dir": tmp_path / "one"}, family)
    metrics = trained(changes, family)
    rollouts = tmp_path / "run/rollouts/step_000002.jsonl"
    assert largest_gap(rounded_model(tmp_path / "one/hf", tmp_path / "rounded"), rollouts) < 2e-5
    # The trainer's own weights are not rounded.
    assert metrics[1]["mismatch/max"] == pytest.approx(largest_gap(tmp_path / "one/hf", rollouts), abs=2e-5)
    assert metrics[1]["mismatch/max"] > 1e-3


def test_the_kernels_read_half_the_bytes(tiny_model):
    def engine_bytes(bf16_matrices):
        model = open_model(folder := tiny_model("qwen3_moe"))
        decoder = Decoder(model.architecture, torch.device("cpu"), torch.float32, Precision(), bf16_matrices)
        EmbeddedEngine(decoder, model.table).load_weights([list(stored_tensors(folder).items())])
        return sum(tensor.nbytes for layer in decoder.tensors.values() for tensor in layer.values())

    assert engine_bytes(True) / engine_bytes(False) == pytest.approx(0.5 if build.library() else 1, abs=0.01)


def test_the_gap_is_corrected_by_default():
    assert configure("model", BF16).method.correction == "tis"


def test_sglang_is_refused():
    with pytest.raises(ConfigError, match="quantization=bf16 is for the embedded engine"):
        configure("model", BF16 | {"rollout.engine": "sglang"})


def test_a_bf16_model_is_refused():
    with pytest.raises(ConfigError, match=r"quantization=bf16 has no effect with model\.dtype=bfloat16"):
        configure("model", BF16 | {"model.dtype": "bfloat16"})
