"""The doctor with the recipes' models: its miniature in their layouts, and its check of their kernels."""

from dataclasses import replace

import pytest
import torch

from megatron_rl.actor.delta_kernels import FusedRule
from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.config.messages import validated
from megatron_rl.config.model import ParallelConfig
from megatron_rl.config.text import merge
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.doctor import kernels
from megatron_rl.tools.doctor.checkup import CheckFailed, Checkup
from megatron_rl.tools.doctor.miniature import miniature_settings, write_miniature
from megatron_rl.tools.doctor.self_test import _try_kernels
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.worker import Worker
from moe.delta_rule import ChunkedRule
from moe.opening import open_model
from tests.support.harness import configure

QWEN = "Qwen/Qwen3.5-35B-A3B"
FEW_HEADS = ParallelConfig(tp=16)


@pytest.fixture
def workers():
    return InProcess(Worker(configure("unused")))


@pytest.mark.parametrize("recipe", ["moonlight", "gpt-oss-20b", "glm-4.5-air", "qwen3.5-35b-a3b", "deepseek-v3"])
def test_the_miniature_takes_each_recipes_layout(recipe, tmp_path):
    config = load_config(recipe, [], NO_DATA)
    small = validated(merge(miniature_settings(config), {"model": {"path": str(tmp_path / "model")}}))
    write_miniature(small, tmp_path / "model")
    run_spec = resolve_run_spec(small, open_model(tmp_path / "model"), Hardware.assumed(True), trainer_ranks(config))
    assert (run_spec.config.parallel, run_spec.config.rollout.tp) == (config.parallel, config.rollout.tp)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (QWEN, "the gated delta rule and full attention in bfloat16"),
        ("openai/gpt-oss-20b", "windowed attention and full attention in bfloat16"),
        ("google/gemma-2-2b-it", "windowed attention and full attention in bfloat16"),
        ("moonshotai/Moonlight-16B-A3B-Instruct", "full attention in bfloat16"),
    ],
)
def test_sound_kernels_pass(workers, source, said):
    assert kernels.check_kernels(workers, kernels.unusual_attention(source), FEW_HEADS).startswith(said)


def test_a_fused_rule_whose_first_states_get_no_gradient_fails(workers, monkeypatch):
    def forgetful(self, inputs, first_states):
        rule = ChunkedRule(self._bounds_on_host.diff().tolist(), inputs.values.device)
        return rule(inputs, None if first_states is None else first_states.detach())

    hardware = replace(workers.hardware()[0], fla=True)
    monkeypatch.setattr(Worker, "hardware", lambda self: hardware)
    monkeypatch.setattr(FusedRule, "__call__", forgetful)
    with pytest.raises(CheckFailed, match="on rank 0, the gated delta rule in bfloat16 is off by"):
        kernels.check_kernels(workers, kernels.unusual_attention(QWEN), FEW_HEADS)


def test_a_kernel_that_ignores_the_window_fails(workers, monkeypatch):
    real = kernels.attention_kernel

    def without_window(spans, device, dtype, dot_product, *rest):
        spoilt = replace(dot_product, window=None) if dtype == torch.bfloat16 else dot_product
        return real(spans, device, dtype, spoilt, *rest)

    monkeypatch.setattr(kernels, "attention_kernel", without_window)
    with pytest.raises(CheckFailed, match="windowed attention in bfloat16 is off by"):
        kernels.check_kernels(workers, kernels.unusual_attention("openai/gpt-oss-20b"), FEW_HEADS)


@pytest.mark.parametrize(
    ("source", "line"),
    [(QWEN, "ok   model's kernels"), ("/no/such/model", "skip model's kernels"), ("Qwen/Qwen3-30B-A3B", "")],
)
def test_only_a_model_with_other_kernels_gets_the_check(workers, capsys, source, line):
    _try_kernels(configure(source, {"model.dtype": "bfloat16", "parallel.tp": 16}), workers, Checkup())
    assert capsys.readouterr().out[:20] == line
