"""Our Triton kernels against plain autograd in fp64: on a GPU, and without one in Triton's interpreter."""

import json
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_rl.actor import triton_kernels
from megatron_rl.actor.compat import import_megatron
from megatron_rl.actor.fused import FusedRotation, swiglu
from megatron_rl.actor.truncation import Truncation
from moe.precision import Precision
from moe.rope import Rope
from rollout.sampling_mask import SamplingMask
from tests.support.forked import exit_codes, forked
from tests.support.harness import EVERY_LOSS, ROOT, ROUTER_LOSSES, assert_same_weights, run
from tests.support.layout_runner import run_case, run_cases

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.015}
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
ONE_RANK = SimpleNamespace(size=lambda: 1)


def assert_matches(fused, plain, inputs, dtype):
    """Compare the outputs and the gradients. `plain` gets the same values in fp64."""
    results = []
    for function, own in ((fused, inputs), (plain, [each.double() for each in inputs])):
        own = [each.detach().requires_grad_() for each in own]
        output = function(*own)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype).to(output)
        results.append([output, *torch.autograd.grad(output, own, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= TOLERANCES[dtype] * expected.norm()


def check_swiglu(shape, has_gates, device, dtype):
    def plain(gate_up, gates=None):
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up * (1 if gates is None else gates[:, None])

    gate_up = (3 * torch.randn(shape)).to(device, dtype)
    assert_matches(swiglu, plain, [gate_up, torch.rand(shape[0], device=device)] if has_gates else [gate_up], dtype)


def check_rope(heads, head_dim, dims, device, dtype):
    """The heads are a slice of a wider tensor, as a fused projection gives them."""
    rope = Rope(dims=dims, rope_theta=100.0, original_max_position_embeddings=64)
    positions = torch.tensor([0, 1, 2, 9, 3], device=device)
    angles = positions[:, None, None] * 100.0 ** (-torch.arange(0, dims, 2, device=device).double() / dims)

    def plain(projected):
        first, second, rest = projected[:, :, 3:].split([dims // 2, dims // 2, head_dim - dims], -1)
        turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag, rest], -1)

    rotate = FusedRotation(rope, positions, dtype)
    projected = torch.randn(5, heads, head_dim + 3).to(device, dtype)
    assert_matches(lambda each: rotate(each[:, :, 3:]), plain, [projected], dtype)


def check_head(device, dtype, rows=7, vocabulary=50, cap=None, sets=None, fp32_head=False):
    from megatron_rl.actor.head import Head, _FusedHead

    model = SimpleNamespace(logit_scale=0.9, logit_soft_cap=cap)
    head = Head(model, temperature=0.7, chunk_tokens=3, precision=Precision(fp32_head=fp32_head))
    tokens = torch.tensor([each[0] if each else 0 for each in sets]) if sets else torch.randint(vocabulary, [rows])
    tokens = tokens.to(device)
    truncation = Truncation(SamplingMask.from_lists(sets), 0) if sets else None
    allowed = torch.ones(rows, vocabulary, dtype=torch.bool, device=device)
    for row, ids in enumerate(sets or []):
        if ids:
            allowed[row] = torch.from_numpy(np.isin(np.arange(vocabulary), ids))

    def fused(hidden, weight):
        return torch.stack(_FusedHead.apply(hidden, weight, tokens, head, ONE_RANK, truncation)[:2])

    def plain(hidden, weight):
        logits = 0.9 * hidden @ weight.T
        logits = cap * (logits / cap).tanh() if cap else logits
        logprobs = (logits / 0.7).masked_fill(~allowed, -1e4).log_softmax(-1)
        return torch.stack([logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)])

    # Later ids have larger logits, so that a row's peak moves from block to block.
    weight = torch.randn(vocabulary, 16) * torch.linspace(0.1, 0.4, vocabulary)[:, None]
    assert_matches(fused, plain, [torch.randn(rows, 16).to(device, dtype), weight.to(device, dtype)], dtype)


CHECKS = {
    "SwiGLU": partial(check_swiglu, (3, 1, 48), False),
    "SwiGLU with gates, in two blocks": partial(check_swiglu, (4, 2 * 1408), True),
    "SwiGLU of no rows": partial(check_swiglu, (0, 48), True),
    "RoPE": partial(check_rope, 2, 16, 16),
    "RoPE of part of each head": partial(check_rope, 11, 40, 12),
    "head": check_head,
    "head, in three blocks": partial(check_head, vocabulary=9001),
    "head with a soft cap": partial(check_head, cap=1.5),
    "head in fp32": partial(check_head, fp32_head=True),
    "head with sampling masks": partial(
        check_head, rows=4, vocabulary=5000, sets=[[4999, 4500], [], [7], [3, 9, 4200]]
    ),
    "head of no rows": partial(check_head, rows=0),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_matches_plain_autograd_on_a_gpu(name, dtype):
    device = torch.device("cuda")
    import_megatron(device)
    assert triton_kernels.runs_on(torch.empty(0, device=device))
    torch.manual_seed(0)
    CHECKS[name](device, dtype)


@pytest.mark.long
def test_the_kernels_match_plain_autograd_in_tritons_interpreter():
    """Triton reads TRITON_INTERPRET as it is imported, so this takes a process of its own."""
    result = run([sys.executable, "-m", __name__], cwd=ROOT, env=INTERPRETED)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_two_tensor_ranks_with_interpreted_kernels_train_as_one_plain_rank_does(tiny_model, tmp_path):
    model = str(tiny_model("ling_lite", num_hidden_layers=2))
    samples = {"groups": 1, "group_size": 3}
    case = {"model": model, "settings": EVERY_LOSS | ROUTER_LOSSES, "samples": samples, "coded_layers": 0}
    layout = {"parallel": {"tp": 2, "ep": 2}, "trainer.head_chunk_tokens": 5, "trainer.recompute": True}
    (tmp_path / "case.json").write_text(json.dumps(case | {"settings": case["settings"] | layout}))
    result = run([sys.executable, "-m", __name__, tmp_path], cwd=ROOT, env=INTERPRETED)
    assert result.returncode == 0, result.stderr
    actual, expected = torch.load(tmp_path / "case.pt"), run_case(case)
    torch.testing.assert_close(actual["logprobs"], expected["logprobs"], atol=1e-5, rtol=0)
    for step in range(2):
        assert actual["metrics"][step] == pytest.approx(expected["metrics"][step], rel=1e-5, abs=1e-6)
        assert_same_weights(actual["weights"][step + 1], expected["weights"][step + 1], 2e-6)


@pytest.mark.long
@pytest.mark.parametrize("capability", [90, pytest.param(100, marks=pytest.mark.slow)])
def test_the_kernels_compile_for_a_gpu(capability, tmp_path, monkeypatch):
    """The interpreter accepts code that the compiler refuses. Compiling needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_rl.actor.triton_kernels import rope, softmax, swiglu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = dict.fromkeys(["scales", "d_scales", "sums", "by_row"], "*fp32") | {"picked_columns": "*i64"}
    types |= {"scale": "fp32"} | dict.fromkeys(["token_stride", "head_stride", "dim_stride"], "i32")
    mlp = {"width": 1408, "block": 1024}
    head = {"width": 126464, "block": 4096}
    heads = {"direction": -1, "count": 16, "head_dim": 128, "head_block": 8, "dim_block": 128}
    variants = [
        (swiglu.swiglu_forward, [mlp, mlp | {"scales": None}]),
        (swiglu.swiglu_backward, [mlp, mlp | {"scales": None, "d_scales": None}]),
        (softmax.softmax_forward, [head | {"cap": None}, head | {"cap": 30.0}]),
        (softmax.softmax_backward, [head | {"cap": None}, head | {"cap": 30.0}]),
        (rope.rotate, [heads | {"rotated_dims": 128, "dim_stride": 1}, heads | {"rotated_dims": 64}]),
    ]
    for kernel, choices in variants:
        for constants in choices:
            signature = {
                name: "constexpr" if name in constants else types.get(name, "*bf16") for name in kernel.arg_names
            }
            source = triton.compiler.ASTSource(kernel, signature, constants)
            assert triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]


@contextmanager
def kernels_on_the_cpu():
    with mock.patch.object(triton_kernels, "runs_on", lambda tensor: True):
        yield
    # A kernel's module is imported only when the kernel is called.
    assert {f"{triton_kernels.__name__}.{name}" for name in ("softmax", "swiglu")} <= sys.modules.keys()


def train_on_rank(folder, rank):
    with kernels_on_the_cpu():
        run_cases({"case": json.loads((folder / "case.json").read_text())}, folder, rank)


def run_checks():
    import_megatron(torch.device("cpu"))
    with kernels_on_the_cpu():
        for name, check in CHECKS.items():
            for dtype in TOLERANCES:
                print(name, dtype, flush=True)
                torch.manual_seed(0)
                check(torch.device("cpu"), dtype)
    assert f"{triton_kernels.__name__}.rope" in sys.modules


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(exit_codes(forked(partial(train_on_rank, Path(sys.argv[1])), 2)) != {0})
    run_checks()
