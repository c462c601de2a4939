"""Where a bf16 model rounds. Both sides are fed logits that only fp32 can tell apart."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from moe.opening import open_model
from moe.precision import Precision
from rollout.sglang.model import model_settings
from rollout.types import Request, Sample, Sampling
from tests.support.harness import compute_advantages, configure, embedded_engine, start_policy
from tests.support.references import stored_tensors

PROMPT = np.array([5], np.int32)


@pytest.fixture
def folder(tiny_model, tmp_path):
    """Every hidden state is all ones. Row r of the head, and of each router, gives the logit 256 + r / 16."""
    folder = shutil.copytree(tiny_model("qwen3_moe_all_routed"), tmp_path / "model")
    tensors = {
        name: torch.full_like(each, "norm" in name or "embed" in name) for name, each in stored_tensors(folder).items()
    }
    for name, tensor in tensors.items():
        if name.endswith(("lm_head.weight", "mlp.gate.weight")):
            tensor[:12, 0], tensor[:12, 1] = 256, torch.arange(12) / 16
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("router", [False, True])
def test_engine_and_trainer_keep_fp32_where_asked(folder, router, head):
    config = configure(folder, {"model.dtype": "bfloat16", "model.fp32_head": head, "router.fp32": router})
    policy, engine = start_policy(config), embedded_engine(folder, torch.bfloat16, Precision(router, head))
    engine.load_weights(policy.weights())
    [done] = engine.generate([Request(PROMPT, 0)], Sampling(1, 1.0, routes=True))
    sample = Sample(0, PROMPT, done.ids, 0.0, done.logprobs, routes=done.routes)
    exact = (torch.arange(12) / 16).log_softmax(0)
    expected = exact[done.ids[0]].item() if head else -np.log(12)
    assert [done.logprobs[0], policy.log_probs([sample])[0][0]] == pytest.approx([expected] * 2, abs=1e-4)
    assert (set(done.routes[0, 0]) == {9, 10, 11}) == router
    metrics, *_ = policy.train(compute_advantages([sample], config.algorithm))
    assert metrics["router/entropy"] == pytest.approx(-(exact.exp() @ exact).item() if router else np.log(12), abs=1e-4)


def test_sglang_is_told_what_it_can_be(tiny_model):
    ling = open_model(tiny_model("ling_2"))
    default, changed = model_settings(ling, Precision()), model_settings(ling, Precision(False, True))
    assert [each["json_model_override_args"]["router_dtype"] for each in (default, changed)] == ["fp32", None]
    assert [each.get("enable_fp32_lm_head") for each in (default, changed)] == [None, True]
