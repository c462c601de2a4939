"""The embedded engine's CPU kernels against their formulas in fp64, at sizes that leave every kind of remainder."""

import errno
import itertools
import logging

import pytest
import torch

from moe import cpu_kernels
from moe.cpu_kernels import build
from moe.decode_rows import DecodeRows
from moe.dot_product import DotProduct

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[8, 16])
def library(request):
    """Without flags for a CPU, the compiler makes vectors of either width from the ones that every CPU has."""
    return build.compile_library(request.param, [])


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def lanes(library, monkeypatch, request):
    monkeypatch.setattr(build, "library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    torch.manual_seed(0)
    return library.lanes


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_of_any_height_and_number_of_outputs(lanes, dtype):
    for height, outputs in itertools.product([0, 1, 2, 3, 4, 5, 7, 49, 100], [1, 2, 7, 33]):
        rows = torch.randn(3 * lanes, height).T
        matrix = torch.randn(outputs, 3 * lanes).to(dtype)
        assert_close(cpu_kernels.grouped_linear(rows, matrix), rows.double() @ matrix.double().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_group_of_rows_meets_its_own_matrix(lanes, dtype):
    counts = [0, 4, 1, 0, 0, 50, 2, 0]
    rows = torch.randn(sum(counts), 2 * lanes)
    matrices = torch.randn(len(counts), 11, 2 * lanes).to(dtype)
    expected = [run.double() @ matrix.double().T for run, matrix in zip(rows.split(counts), matrices, strict=True)]
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    assert_close(cpu_kernels.grouped_linear(rows, matrices, ends), torch.cat(expected))


def test_a_row_has_the_same_bits_in_any_batch(lanes):
    rows = torch.randn(53, 64)
    matrix = torch.randn(30, 64)
    alone = torch.cat([cpu_kernels.grouped_linear(row[None], matrix) for row in rows])
    assert torch.equal(cpu_kernels.grouped_linear(rows, matrix), alone)


def test_rms_norm(lanes):
    rows = torch.randn(5, 6, 3 * lanes)[:, ::2] * torch.tensor([1e-4, 1, 1e4])[:, None]
    weight = torch.randn(3 * lanes)
    expected = rows.double() / (rows.double().square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight
    assert_close(cpu_kernels.rms_norm(rows, weight, 1e-6), expected)


def attention_case(heads, width, decoded, copies=2):
    """Five rows on three prompts, with two key-value heads. What no row may read is NaN."""
    rows = DecodeRows([21, 1, 6], [2, 0, 0, 1, 2], 40, CPU)
    rows.decoded = decoded
    prompts = torch.randn(copies, 3, 2, 21, width).masked_fill(rows.padding[:, None, :, None], torch.nan)
    own = torch.randn(copies, 5, 2, 40, width)
    own[..., decoded:, :] = torch.nan
    return torch.randn(5, 2 * heads, width), prompts, own, rows


def attention_by_formula(queries, prompts, own, rows, dot_product):
    outputs = []
    for row, prompt in enumerate(rows.prompt_of_row):
        seen = torch.cat([prompts[:, prompt, :, : rows.prompt_lengths[prompt]], own[:, row, :, : rows.decoded]], 2)
        seen = seen[:, :, -(dot_product.window or 0) :].double()
        scores = queries[row].double().unflatten(0, (2, -1)) @ seen[0].mT * dot_product.scale
        outputs.append((scores.softmax(-1) @ seen[-1]).flatten(0, 1))
    return torch.stack(outputs)


@pytest.mark.parametrize("window", [None, 1, 9, 24])
def test_attention_over_a_shared_prompt_and_a_rows_own_tokens(lanes, window):
    for heads, vectors, decoded, copies in itertools.product([1, 2, 3, 4, 8], [1, 5], [1, 11, 40], [1, 2]):
        case = (*attention_case(heads, vectors * lanes, decoded, copies), DotProduct(0.3, window))
        assert_close(cpu_kernels.decode_attention(*case), attention_by_formula(*case))


def test_attention_weights_keep_a_floats_precision_down_to_the_smallest(lanes):
    """Each row sees two keys, whose values are 0 and 1. So its output is the second key's weight."""
    gaps = torch.cat([torch.linspace(0, 86, 500), torch.tensor([88.0, 200.0, 1e30])])
    rows = DecodeRows([1], [0] * len(gaps), 1, CPU)
    rows.advance()
    queries = torch.zeros(len(gaps), 1, lanes)
    queries[:, 0, 0] = -gaps
    prompt = torch.zeros(2, 1, 1, 1, lanes)
    own = torch.ones(2, len(gaps), 1, 1, lanes)
    weights = cpu_kernels.decode_attention(queries, prompt, own, rows, DotProduct(1.0))[:, 0, 0]
    torch.testing.assert_close(weights.double(), (-gaps.double()).sigmoid(), rtol=5e-7, atol=1e-38)


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_damaged_key_shows_in_its_rows_attention_alone(lanes, damage):
    queries, prompts, own, rows = attention_case(1, lanes, 5)
    own[0, 3, :, 2] = damage
    output = cpu_kernels.decode_attention(queries.abs(), prompts, own, rows, DotProduct(1.0))
    assert output.isfinite().flatten(1).any(1).tolist() == [True, True, True, False, True]


def test_this_machine_has_the_kernels_for_widths_that_its_vectors_divide():
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert [cpu_kernels.can_run(CPU, width) for width in (64, 20)] == [has_vectors, False]
    assert not cpu_kernels.can_run(torch.device("cuda"), 64)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "no-such-compiler"), ("cc --no-such-flag", "no-such-flag"), ("cc 'unclosed", "quotation")],
)
def test_without_a_working_compiler_there_is_a_warning_and_no_kernels(monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    with caplog.at_level(logging.WARNING):
        assert build.library.__wrapped__() is None
    assert "C compiler" in caplog.text
    assert cause in caplog.text


def test_the_kernels_load_from_a_folder_that_cannot_be_removed(monkeypatch, tmp_path):
    """On NFS, a loaded library leaves a hidden file in its folder."""

    def refuse(*_, **__):
        raise OSError(errno.ENOTEMPTY, "Directory not empty")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.rmdir", refuse)
    assert build.compile_library(8, []).lanes == 8


def test_a_temporary_folder_that_cannot_run_programs_is_named_in_the_warning(monkeypatch, caplog):
    def refuse(path):
        raise OSError(f"{path}: failed to map segment from shared object")

    monkeypatch.setattr("ctypes.CDLL", refuse)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    with caplog.at_level(logging.WARNING):
        assert build.library.__wrapped__() is None
    assert "$TMPDIR" in caplog.text
