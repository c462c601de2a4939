"""The FP8 quantiser, against transformers' and against the definition of the format."""

import numpy as np
import pytest
import torch

from moe import fp8
from moe.opening import open_model
from tests.support.fp8_models import SIZES, assert_same_bits, blocky, dequantized, quantized
from tests.support.references import stored_tensors

NAME = "up_proj.weight"


def drawn(*shape):
    """Rows of very different sizes, so that some values of a block are subnormal."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * (3 * torch.randn(*shape[:-1], 1, generator=generator)).exp()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(384, 256), (576, 128), (130, 200), (5, 7), (3, 256, 128), (2, 144, 48)])
def test_values_and_scales_are_those_of_transformers(shape, dtype, monkeypatch):
    monkeypatch.setattr(fp8, "_VALUES_AT_ONCE", 2 * 128 * 256)
    weights = drawn(*shape).to(dtype)
    weights[..., 128:256, :128] = 0
    expected = quantized({NAME: weights})
    assert_same_bits(dict(fp8.quantized_bucket([(NAME, weights)], {NAME})), expected)
    assert torch.equal(fp8.dequantize(*fp8.quantize(weights), dtype), dequantized(expected)[NAME].to(dtype))


def test_each_value_is_the_nearest_that_e4m3_has():
    subnormal = [mantissa / 8 * 2.0**-6 for mantissa in range(8)]
    normal = [(1 + mantissa / 8) * 2.0**exponent for exponent in range(-6, 9) for mantissa in range(8)]
    grid = np.array(subnormal + normal[:-1])  # The last code is NaN.
    weights = drawn(128, 128)
    values, scales = fp8.quantize(weights)
    exact = weights.double().numpy() * 448 / weights.abs().max().item()
    least = abs(abs(exact)[..., None] - grid).min(-1)
    assert (abs(values.double().numpy() - exact) <= least + 1e-6 * abs(exact)).all()
    assert scales.item() == pytest.approx(weights.abs().max().item() / 448, rel=1e-6)


@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e-20, 3e38])
def test_blocks_of_extreme_sizes_stay_finite(size):
    weights = torch.full((128, 128), size)
    rounded = fp8.dequantize(*fp8.quantize(weights), torch.float32)
    torch.testing.assert_close(rounded, weights, atol=1e-30, rtol=1e-6)


@pytest.mark.parametrize("family", SIZES)
def test_only_projections_are_quantised(family, tiny_model):
    """So routers, the embedding, the head, norms and biases stay as they are."""
    folder = blocky(tiny_model, family)
    scales = {name for name in quantized(stored_tensors(folder)) if name.endswith("_scale_inv")}
    assert {name + "_scale_inv" for name in fp8.projections(open_model(folder).table)} == scales
