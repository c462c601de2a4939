"""The Triton kernel for paged attention: its values in Triton's interpreter and on a GPU, and that it compiles."""

import json
import sys

import numpy as np
import pytest
import torch

from moe.dot_product import DotProduct
from moe.pages import PAGE_TOKENS, PageTable
from tests.support.harness import ROOT, run

# Query heads, key-value heads, their width, whether keys are values, a window, a soft cap, and whether there are sinks.
CASES = {
    "plain": (4, 2, 12, False, None, None, False),
    "window and sinks": (6, 2, 64, False, 70, None, True),
    "soft cap": (2, 2, 256, False, None, 2.0, False),
    "latent": (20, 1, 576, True, None, None, False),
}
PROMPTS_AND_LENGTHS = [(0, 1), (32, 33), (37, 38), (37, 300), (5, 64)]


def largest_error(name, device, dtype):
    """Against attention written out in fp64, row by row. All of the cache that a row must not read holds NaN."""
    from moe.paged_kernel import paged_attention

    heads, kv_heads, width, keys_are_values, window, soft_cap, has_sinks = CASES[name]
    torch.manual_seed(0)
    rows = len(PROMPTS_AND_LENGTHS)
    pages = torch.randperm(rows * 23).view(rows, 23)
    cache = torch.full((pages.numel(), PAGE_TOKENS, 2 - keys_are_values, kv_heads, width), torch.nan, dtype=dtype)
    queries = torch.randn(rows, heads, width).to(dtype)
    sinks = 3 * torch.randn(heads).to(dtype)
    expected = []
    for row, (prompt, length) in enumerate(PROMPTS_AND_LENGTHS):
        first_own_page = len(range(0, prompt, PAGE_TOKENS))
        places = [divmod(n, PAGE_TOKENS) for n in range(prompt)]
        places += [divmod(first_own_page * PAGE_TOKENS + n, PAGE_TOKENS) for n in range(length - prompt)]
        page, offset = torch.tensor(places[-(window or length) :]).T
        seen = torch.randn(len(page), *cache.shape[2:]).to(dtype)
        cache[pages[row, page], offset] = seen
        seen = seen.double().repeat_interleave(heads // kv_heads, 2)
        scores = torch.einsum("hd,thd->ht", queries[row].double(), seen[:, 0]) * width**-0.5
        weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).exp()
        total = weights.sum(1) + has_sinks * sinks.double().exp()
        expected.append(torch.einsum("ht,thd->hd", weights / total[:, None], seen[:, -1]))
    prompts, lengths = torch.tensor(PROMPTS_AND_LENGTHS, device=device).T
    listed = torch.nn.functional.pad(pages, (3, 0)).to(device)[:, 3:]  # In the engine they are columns of a table.
    actual = paged_attention(
        queries.to(device),
        cache.flatten(0, 1).to(device),
        PageTable(listed, prompts, lengths, lengths),
        DotProduct(width**-0.5, window, soft_cap),
        sinks.to(device) if has_sinks else None,
    )
    return (actual.cpu() - torch.stack(expected)).abs().max().item()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_formula_on_a_gpu(name):
    assert largest_error(name, torch.device("cuda"), torch.bfloat16) < 0.03


@pytest.mark.long
def test_it_matches_the_formula_in_tritons_interpreter():
    result = run([sys.executable, "-m", __name__], cwd=ROOT, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout.splitlines()[-1])
    assert len(errors) == 2 * len(CASES)
    np.testing.assert_array_less(errors, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype"), [(86, torch.bfloat16), (90, torch.bfloat16), (100, torch.bfloat16), (90, torch.float32)]
)
@pytest.mark.parametrize("name", CASES)
def test_it_compiles_and_fits_the_gpus_shared_memory(name, capability, dtype, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from moe.paged_kernel import attend_to_split, constants, launch_options

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    heads, kv_heads, width, keys_are_values, window, soft_cap, _ = CASES[name]
    cache = torch.empty(0, 2 - keys_are_values, kv_heads, width, dtype=dtype)
    fixed = constants(heads, cache, DotProduct(0.1, window, soft_cap))
    values = "*bf16" if dtype == torch.bfloat16 else "*fp32"
    types = [values, values, "*i64", "*i64", "*i64", "*fp32", "*fp32", "i32", *["constexpr"] * len(fixed)]
    aligned = {(number,): [["tt.divisibility", 16]] for number in (0, 1, 3, 4, 5, 6)}
    signature = dict(zip(attend_to_split.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(attend_to_split, signature, fixed, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), launch_options(width))
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 1024 * (99 if capability == 86 else 227)


def interpret():
    """With several splits, of which short rows leave some empty, and with one that takes several tiles."""
    from moe import paged_kernel

    errors = []
    for paged_kernel._MOST_SPLITS in (3, 1):
        errors += [largest_error(name, torch.device("cpu"), torch.float32) for name in CASES]
    print(json.dumps(errors))


if __name__ == "__main__":
    interpret()
