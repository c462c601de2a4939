"""Tensors that have a device, a shape and a storage of some size, but no values, and torch's operators on them.

torch's `FakeTensorMode` says what each operator returns, and refuses what CUDA would. It is asked once for each
signature, on copies: it is ten times slower than a look-up, and its reference cycles would hold a rank's memory.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

aten = torch.ops.aten
GPU = torch.device("cuda", 0)


class Fake(Tensor):
    place: torch.device
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Answers torch's questions about the tensor. Operations go to the dispatch mode."""
        if op is aten._has_compatible_shallow_copy_type.default:
            return type(args[0]) is type(args[1])
        assert op is torch.ops.prim.device.default, f"{op} got a fake tensor outside the rehearsal"
        return cls.place

    def __repr__(self) -> str:  # type: ignore[override]
        return f"fake {self.dtype}{list(self.shape)} on {self.place}"

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def data_ptr(self) -> int:
        return (self.untyped_storage()._cdata << 40) + int(self.storage_offset()) * self.itemsize


class FakeOnGpu(Fake):
    place = GPU


class FakeOnHost(Fake):
    place = torch.device("cpu")


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: bool


class _Argument(NamedTuple):
    """A result that is the operator's own argument, by its number among the tensors."""

    number: int


_TORCH_FAKE = FakeTensorMode(allow_fallback_kernels=False)
_results: dict[Hashable, Any] = {}


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors in nested lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def run_fake(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on fake tensors."""
    if op.is_view or op is aten._unsafe_view.default:
        views = op(_on_meta(args[0]), *args[1:], **kwargs)
        kind = type(args[0])
        return _fake(kind, views) if isinstance(views, Tensor) else [_fake(kind, view) for view in views]
    if op.overloadpacket in (aten.set_, aten.resize_) or torch.Tag.inplace_view in op.tags:
        args[0].data = _fake(type(args[0]), op(*_replace(Fake, _on_meta, args), **kwargs))
        return args[0]
    signature = (op, _signature(args), tuple(kwargs), _signature(list(kwargs.values())))
    if signature not in _results:
        _results[signature] = _ask_torch(op, args, kwargs)
    arguments = list(tensors_in((*args, *kwargs.values())))
    return _replace(_Layout | _Argument, lambda result: _build(result, arguments), _results[signature])


def _fake(kind: type[Fake], meta: Tensor) -> Tensor:
    return Tensor._make_subclass(kind, meta, dispatch_device=True, device_for_backend_keys=kind.place)


def _on_meta(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same storage."""
    meta = torch.empty(0, dtype=tensor.dtype, device="meta")
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    meta.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if storage.nbytes() != size:  # It was offloaded, and must stay empty.
        storage.resize_(size)
    return meta


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_cuda)


def _signature(value: Any) -> Hashable:
    """All of an argument that can decide the shapes and types of an operator's results."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, type(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    kind: Any = type(value)
    return kind, value


def _ask_torch(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's results, with a `_Layout` or an `_Argument` in place of each tensor."""

    def copy(layout: _Layout) -> Tensor:
        device = GPU if layout.on_gpu else "cpu"
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)

    layouts = _replace(Tensor, _layout, [args, list(kwargs.values())])
    with _TORCH_FAKE:
        args, values = _replace(_Layout, copy, layouts)
        result = op(*args, **dict(zip(kwargs, values, strict=True)))
    own = {id(tensor): _Argument(number) for number, tensor in enumerate(tensors_in([args, values]))}
    return _replace(Tensor, lambda tensor: own.get(id(tensor)) or _layout(tensor), result)


def _build(result: _Layout | _Argument, arguments: list[Tensor]) -> Tensor:
    if isinstance(result, _Argument):
        return arguments[result.number]
    meta = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device="meta")
    return _fake(FakeOnGpu if result.on_gpu else FakeOnHost, meta)


def _replace(kind: Any, convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert each value of that kind in nested lists. torch's own `tree_map` leaves reference cycles."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        return type(value)([_replace(kind, convert, each) for each in value])
    return value
