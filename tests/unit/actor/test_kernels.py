"""The paths that exist for speed, against the plain ones. Tiny models would not reach them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_rl.actor.compat import import_megatron
from megatron_rl.actor.fused import RootMeanSquare, SwiGLU
from megatron_rl.runtime.hardware import local_device
from rollout.types import Request, Sampling
from tests.support.harness import embedded_engine, pack_every_matrix
from tests.support.references import load_reference, response_logprobs, stored_tensors


def assert_same_gradients(actual, expected, inputs, **tolerances):
    upstream = torch.randn_like(expected)
    for ours, theirs in zip(
        *([each, *torch.autograd.grad(each, inputs, upstream)] for each in (actual, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, **tolerances)


def test_fused_steps_have_autograds_gradients():
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 3, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    assert_same_gradients(SwiGLU.apply(hidden), F.silu(hidden[..., :8]) * hidden[..., 8:], [hidden])
    assert_same_gradients(
        RootMeanSquare.apply(hidden, weight, 0.1), F.rms_norm(hidden, [16], weight, 0.1), [hidden, weight]
    )


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_grouped_products_are_each_experts_own(device, dtype):
    import_megatron(local_device())
    from megatron_rl.actor.experts import by_kernel, grouped_linear

    torch.manual_seed(0)
    counts = [3, 0, 11, 1]
    rows, *matrices = (torch.randn(n, 16, device=device, dtype=dtype, requires_grad=True) for n in (15, 8, 8, 8, 8))
    for multiply in (by_kernel, grouped_linear):
        expected = torch.cat([own @ matrix.T for own, matrix in zip(rows.split(counts), matrices, strict=True)])
        assert_same_gradients(multiply(rows, matrices, counts), expected, [rows, *matrices])


@pytest.mark.parametrize("family", ["qwen2", "granite_moe", "ling_lite", "ling_2"])
def test_packed_matrices_give_the_references_log_probs_after_each_sync(tiny_model, monkeypatch, family):
    pack_every_matrix(monkeypatch)
    engine, tensors = embedded_engine(folder := tiny_model(family)), stored_tensors(folder)
    engine.load_weights([[(name, tensor / 2) for name, tensor in tensors.items()]])
    engine.load_weights([[pair] for pair in reversed(tensors.items())])
    assert engine._decoder.tensors[None]["head"].is_mkldnn != torch.cuda.is_available()
    requests, reference = [Request(np.arange(3, 6 + n, dtype=np.int32), n) for n in range(5)], load_reference(folder)
    for request, made in zip(requests, engine.generate(requests, Sampling(6, 1.0)), strict=True):
        np.testing.assert_allclose(made.logprobs, response_logprobs(reference, request.prompt_ids, made.ids), atol=1e-4)
