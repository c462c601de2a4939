"""Sends each torch operation to real or to fake tensors, and meters it.

GPU tensors are fake. So are pinned tensors and large copies on the host, which a rank has tens of gigabytes of. Other
host tensors are real, since the code reads their values. A value that it reads from the GPU is made up.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from .fake_tensors import Fake, FakeOnGpu, FakeOnHost, run_fake, tensors_in
from .meter import METER

aten = torch.ops.aten
_LARGEST_REAL_COPY = 1 << 20
_MADE_UP_NUMBER = 2  # As a gradient norm, it is one that gets clipped.
_PLAIN_TYPES = {Tensor, nn.Parameter, FakeOnGpu, FakeOnHost}
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten.resize_),
}
_DEPTHWISE = torch._C._ConvBackend.CudaDepthwise2d  # type: ignore[attr-defined]
_real_address = UntypedStorage.data_ptr
_real_resize = UntypedStorage.resize_

type Collective = Callable[[OpOverload, tuple[Any, ...]], Any]


class OffloadedError(RuntimeError):
    """An operation uses a tensor that is offloaded. On a GPU, that is an illegal memory access."""


def require_resident(name: object, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise OffloadedError(f"{name} uses an offloaded tensor of shape {tuple(tensor.shape)}")


class _Dispatch(TorchDispatchMode):
    def __init__(self, run_collective: Collective) -> None:
        super().__init__()
        self._run_collective = run_collective

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against that costs more than an operation.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].place
        if op is aten._has_compatible_shallow_copy_type.default:
            return NotImplemented if types else op(*args)
        if not _PLAIN_TYPES.issuperset(types):
            return NotImplemented  # Transformer Engine's FP8 tensors turn it into operations on their bytes.
        if op is aten.record_stream.default:
            return None
        kwargs = kwargs or {}
        inputs = [each for each in tensors_in((*args, *kwargs.values())) if isinstance(each, Fake)]
        if op.namespace == "c10d":
            require_resident(op, inputs)
            return self._run_collective(op, args)
        pinned = bool(kwargs.pop("pin_memory", None))
        if not (inputs or pinned or torch.device(kwargs.get("device") or "cpu").type == "cuda"):
            return op(*args, **kwargs)
        if op.is_view:
            return run_fake(op, args, kwargs)
        has_kernel = op.overloadpacket not in _NO_KERNEL
        if has_kernel:
            require_resident(op, inputs)
        result = _result(op, args, kwargs)
        outputs = [each for each in tensors_in([result]) if isinstance(each, Fake)]
        for output in outputs:
            METER.track(output, pinned)
        on_gpu = {id(each): each for each in (*inputs, *outputs) if isinstance(each, FakeOnGpu)}
        if has_kernel and on_gpu:
            METER.launch(on_gpu.values(), op.overloadpacket.__name__)
        return result


def _result(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operator's result on fake tensors, with a made-up value wherever the host reads one."""
    if op is aten._local_scalar_dense.default:
        METER.sync()
        return torch.tensor(_MADE_UP_NUMBER, dtype=args[0].dtype).item()
    if op is aten.equal.default:
        METER.sync()
        return args[0].shape == args[1].shape
    shape = _selected_shape(op, args)
    if shape is not None:
        METER.sync()
        dtype = torch.long if op is aten.nonzero.default else args[0].dtype
        return run_fake(aten.new_empty.default, (args[0], shape), {"dtype": dtype})
    if op is aten.copy_.default:
        target, source, *non_blocking = args
        _count_sync_of_copy(source, target, any(non_blocking))
    result = run_fake(op, args, kwargs)
    if op is aten._to_copy.default:
        _count_sync_of_copy(args[0], result, kwargs.get("non_blocking", False))
        if isinstance(args[0], FakeOnGpu) and isinstance(result, FakeOnHost) and result.numel() <= _LARGEST_REAL_COPY:
            return torch.ones(result.shape, dtype=result.dtype)
    return result


def _selected_shape(op: OpOverload, args: tuple[Any, ...]) -> list[int] | None:
    """The shape of a selection by a mask. The mask is taken to be true everywhere, which gives the largest result."""
    if op is aten.nonzero.default:
        return [args[0].numel(), args[0].dim()]
    if op is aten.masked_select.default:
        return [args[0].numel()]
    if op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype == torch.bool:
        [mask] = args[1]
        return [mask.numel(), *args[0].shape[mask.dim() :]]
    return None


def _count_sync_of_copy(source: Tensor, target: Tensor, non_blocking: bool) -> None:
    if isinstance(source, FakeOnGpu) != isinstance(target, FakeOnGpu) and not non_blocking:
        METER.sync()


@contextmanager
def fake_gpu_tensors(run_collective: Collective) -> Iterator[None]:
    """Within this block, GPU tensors are fake and metered, and collectives go to `run_collective`."""
    torch._C._set_only_lift_cpu_tensors(True)  # Or torch.tensor(..., device="cuda") would bypass the dispatcher.
    with (
        mock.patch.object(fake_tensor, "init_gpu_context", lambda device: None),
        mock.patch.multiple(UntypedStorage, resize_=_resize, data_ptr=_storage_address),
        mock.patch.object(nn.Module, "_apply", _move_module),
        torch.autograd.set_multithreading_enabled(False),
        # Choosing a kernel asks the driver. Only fp32 comes here, where grouped heads leave a GPU just this one.
        sdpa_kernel(SDPBackend.MATH),
        # So does choosing a convolution's. The only one is the gated delta net's, which is depthwise.
        mock.patch.object(torch._C, "_select_conv_backend", lambda *_, **__: _DEPTHWISE),
        _Dispatch(run_collective),
    ):
        yield


def _storage_address(storage: UntypedStorage) -> int:
    """A distinct address for each storage. Fake ones are all at 0, and the code tells storages apart by address."""
    return int(storage._cdata if storage.device.type == "meta" else _real_address(storage))


def _resize(storage: UntypedStorage, nbytes: int) -> None:
    _real_resize(storage, nbytes)
    METER.resize(storage)


def _move_module(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """`Module.to`. A real parameter that turns fake is a new object, and must keep Megatron's attributes."""
    for owner in module.modules() if recurse else [module]:
        for name, parameter in list(owner.named_parameters(recurse=False)):
            with torch.no_grad():
                moved = convert(parameter)
            if moved is not parameter:
                setattr(owner, name, nn.Parameter(moved, parameter.requires_grad))
                vars(owner.get_parameter(name)).update(vars(parameter))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, convert(buffer))
    return module
