"""The embedded engine's kernels for x86 CPUs: products of a few rows, RMSNorm, and attention for a new token.

They compute in fp32 and have no gradients. A row's result does not depend on the other rows in its batch.
"""

import torch
from torch import Tensor

from moe.cpu_kernels import build
from moe.decode_rows import DecodeRows
from moe.dot_product import DotProduct


def can_run(device: torch.device, width: int) -> bool:
    """Whether the kernels are there, and take rows or heads of this width."""
    if device.type != "cpu":
        return False
    library = build.library()
    return library is not None and width % library.lanes == 0


def grouped_linear(rows: Tensor, matrices: Tensor, ends: Tensor | None = None) -> Tensor:
    """Multiply each group's run of rows, which stops at its entry in `ends`, by that group's matrix.

    `matrices` is `[groups, outputs, width]`, in fp32 or bf16. Without `ends`, it is one matrix for all rows.
    """
    library = build.library()
    outputs, width = matrices.shape[-2:]
    height = rows.shape[0]
    assert library and matrices.is_contiguous() and matrices.dtype in (torch.float32, torch.bfloat16)
    assert rows.shape == (height, width) and (ends is None or ends.dtype == torch.int32)
    rows = rows.float().contiguous()
    output = rows.new_empty(height, outputs)
    library.functions.grouped_linear(
        output.data_ptr(),
        rows.data_ptr(),
        matrices.data_ptr(),
        matrices.dtype == torch.bfloat16,
        0 if ends is None else ends.data_ptr(),
        1 if ends is None else len(ends),
        height,
        outputs,
        width,
        torch.get_num_threads(),
    )
    return output


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension of fp32 values."""
    library = build.library()
    width = rows.shape[-1]
    assert library and rows.dtype == weight.dtype == torch.float32 and weight.shape == (width,)
    rows = rows.contiguous()
    weight = weight.contiguous()
    output = torch.empty_like(rows)
    library.functions.rms_norm(output.data_ptr(), rows.data_ptr(), weight.data_ptr(), rows.numel() // width, width, eps)
    return output


def decode_attention(
    queries: Tensor, prompts: Tensor, own: Tensor, rows: DecodeRows, dot_product: DotProduct
) -> Tensor:
    """Attention without sinks or a soft cap, for queries of `[rows, heads, head_dim]`.

    `prompts` and `own` are a `KeyValueCache`'s fp32 tensors. Each begins with the keys and ends with the values.
    """
    library = build.library()
    assert library
    _, count, kv_heads, capacity, width = own.shape
    heads = queries.shape[1] // kv_heads
    longest_prompt = prompts.shape[3]
    most_keys = longest_prompt + rows.decoded
    threads = torch.get_num_threads()
    queries = queries.float().contiguous()
    output = torch.empty_like(queries)
    scratch = queries.new_empty(threads, heads, most_keys + library.lanes)
    tensors = (output, queries, prompts[0], prompts[-1], own[0], own[-1], rows.prompt_index, rows.lengths, scratch)
    library.functions.decode_attention(
        *(tensor.data_ptr() for tensor in tensors),
        scratch.shape[-1],
        count,
        kv_heads,
        heads,
        width,
        longest_prompt,
        capacity,
        rows.decoded,
        dot_product.window or most_keys,
        threads,
        dot_product.scale,
    )
    return output
