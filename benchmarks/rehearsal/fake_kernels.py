"""Stand-ins for the functions of Transformer Engine's C++ extension. Each returns outputs of the right shape.

The names and arguments are those of Transformer Engine 2.21. The scratch memory inside a kernel is not counted.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from math import prod
from typing import Any

import torch
from torch import Tensor

from .dispatch import require_resident
from .meter import METER

KERNELS: dict[str, Callable[..., Any]] = {}
_IN_PLACE = (
    *("fused_amax_and_scale_update_after_reduction", "fused_multi_row_padding", "fused_multi_row_unpadding"),
    *("multi_tensor_adam", "multi_tensor_scale", "multi_tensor_sgd"),
    *("thd_grad_correction", "thd_out_correction", "thd_second_half_lse_correction"),
)


def _kernel[**P, T](function: Callable[P, T], name: str | None = None) -> Callable[P, T]:
    """Register a stand-in. Each call checks that its tensors are not offloaded, and counts as one GPU operation."""

    @wraps(function)
    def launch(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        tensors = list({id(each): each for each in _plain_tensors([args, *kwargs.values(), result])}.values())
        require_resident(name or function.__name__, tensors)
        METER.launch(tensors, name or function.__name__)
        return result

    KERNELS[name or function.__name__] = launch
    return function


for _name in _IN_PLACE:
    _kernel(lambda *_: None, _name)


def _plain_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors among these values. A quantized tensor stands for its bytes and its scales."""
    for value in values:
        if hasattr(value, "get_metadata"):
            yield from _plain_tensors(list(value.get_metadata().values()))
        elif isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _plain_tensors(value)


def _torch_dtype(te_dtype: Any) -> torch.dtype:
    return {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}[te_dtype.name]


def _empty(shape: Sequence[int], dtype: torch.dtype, quantizer: Any = None) -> Any:
    if quantizer is None:
        return torch.empty(tuple(shape), dtype=dtype, device="cuda")
    return create_empty_quantized_tensor(quantizer, shape, dtype)


def create_empty_quantized_tensor(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Any:
    from transformer_engine.pytorch.dynamo.tensor_spec import TensorSpec

    return TensorSpec(shape=tuple(shape), dtype=dtype, quantizer=quantizer, device=torch.device("cuda")).create_tensor()


KERNELS["create_empty_quantized_tensor"] = create_empty_quantized_tensor


@_kernel
def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Any = None) -> Any:
    return _empty(tensor.shape, tensor.dtype, quantizer) if output is None else output


@_kernel
def split_quantize(tensor: Tensor, rows: Sequence[int], quantizers: Sequence[Any], **_: Any) -> list[Any]:
    parts = zip(tensor.split(list(rows)), quantizers, strict=True)
    return [_empty(part.shape, tensor.dtype, quantizer) for part, quantizer in parts]


@_kernel
def bgrad_quantize(gradient: Tensor, quantizer: Any) -> list[Any]:
    return [gradient.new_empty(gradient.shape[-1]), quantize(gradient, quantizer)]


@_kernel
def dequantize(tensor: Any, dtype: Any) -> Tensor:
    return _empty(tensor.size(), _torch_dtype(dtype))


@_kernel
def fp8_transpose(data: Tensor, dtype: Any, out: Tensor | None = None) -> Tensor:
    return data.new_empty(data.shape[-1], prod(data.shape[:-1])) if out is None else out


@_kernel
def swap_first_dims(tensor: Tensor, out: Tensor | None = None) -> Tensor:
    return _empty(tensor.transpose(0, 1).shape, tensor.dtype) if out is None else out


def bulk_allocate(shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype], *_: Any) -> list[Tensor]:
    """Tensors that share one buffer, which is freed with the last of them."""
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    parts = _empty([sum(sizes)], torch.uint8).split(sizes)
    return [part.view(dtype).view(*shape).data for part, dtype, shape in zip(parts, dtypes, shapes, strict=True)]


KERNELS["bulk_allocate"] = bulk_allocate


def _product_shape(a: Any, a_transposed: bool, b: Any, b_transposed: bool) -> tuple[int, ...]:
    """The shape of op(b) @ op(a), since cuBLAS counts in columns. Leading dimensions count as rows."""
    *a_rows, a_columns = a.size()
    *b_rows, b_columns = b.size()
    inner, columns = (a_columns, prod(a_rows)) if a_transposed else (prod(a_rows), a_columns)
    rows, b_inner = ([b_columns], prod(b_rows)) if b_transposed else (b_rows, b_columns)
    if inner != b_inner:
        raise RuntimeError(f"cannot multiply {tuple(a.size())} and {tuple(b.size())}")
    if hasattr(a, "get_metadata") and (a_columns % 16 or b_columns % 16 or inner % 16):
        raise RuntimeError(f"an FP8 product needs multiples of 16, and has {tuple(a.size())} and {tuple(b.size())}")
    return *rows, columns


@_kernel
def generic_gemm(
    a: Any,
    a_transposed: bool,
    b: Any,
    b_transposed: bool,
    out: Any,
    quantizer: Any,
    dtype: Any,
    bias: Tensor | None,
    bias_dtype: Any,
    gelu: bool,
    gelu_input: Any,
    is_gradient: bool,
    *_: Any,
    **__: Any,
) -> list[Any]:
    shape = _product_shape(a, a_transposed, b, b_transposed)
    if out is None:
        out = _empty(shape, a.dtype if dtype is None else _torch_dtype(dtype), quantizer)
    bias_gradient = _empty([b.size()[-1]], out.dtype) if is_gradient and bias is not None else None
    return [out, bias_gradient, None, None]


@_kernel
def te_general_grouped_gemm(
    a: Sequence[Any], a_transposed: bool, b: Sequence[Any], b_transposed: bool, out: Any, dtype: Any, *rest: Any
) -> Any:
    for one, other in zip(a, b, strict=True):
        _product_shape(one, a_transposed, other, b_transposed)
    _, biases, *_ = rest
    return biases


@_kernel
def rmsnorm_fwd(hidden: Tensor, weight: Tensor, eps: float, out: Any, quantizer: Any, dtype: Any, *_: Any) -> list[Any]:
    if out is None:
        out = _empty(hidden.shape, _torch_dtype(dtype), quantizer)
    return [out, None, _empty([prod(hidden.shape[:-1])], torch.float32)]


@_kernel
def rmsnorm_bwd(gradient: Tensor, hidden: Tensor, scale: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(hidden), torch.empty_like(weight)]


@_kernel
def fused_attn_fwd(*args: Any) -> list[Tensor]:
    """For packed tokens: the output, each row's log-sum-exp, and the random state."""
    queries, _, values = args[16:19]
    tokens, heads, _ = queries.shape
    output = queries.new_empty(tokens, heads, values.shape[-1])
    return [output, _empty([tokens, heads, 1], torch.float32), _empty([2], torch.long)]


@_kernel
def fused_attn_bwd(*args: Any) -> list[Tensor | None]:
    """The gradients of the queries, keys and values, and none for a bias or a sink."""
    return [*(_empty(each.shape, each.dtype) for each in args[19:22]), None, None]


@_kernel
def thd_read_half_tensor(tensor: Tensor, bounds: Tensor, half: int) -> Tensor:
    """Half of each sequence. Keys and values may be stacked in front of their tokens."""
    return torch.empty_like(tensor.chunk(2, tensor.dim() - 3)[0], memory_format=torch.contiguous_format)


@_kernel
def thd_read_second_half_lse(sums: Tensor, bounds: Tensor, is_packed: bool, length: int) -> Tensor:
    return sums.new_empty(*sums.shape[:-1], length)


@_kernel
def thd_cp_rank_order_to_sequence_order(tensor: Tensor, *_: Any) -> Tensor:
    return _empty(tensor.shape, tensor.dtype)


@_kernel
def thd_sequence_order_to_cp_rank_order(tensor: Tensor, *_: Any) -> Tensor:
    return _empty(tensor.shape, tensor.dtype)


@_kernel
def multi_tensor_l2norm(chunk: int, overflow: Tensor, tensors: Any, per_tensor: bool = False) -> tuple[Tensor, Tensor]:
    return _empty([1], torch.float32), _empty([len(tensors[0]) if per_tensor else 0], torch.float32)
