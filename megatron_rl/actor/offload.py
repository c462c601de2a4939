"""Moves a rank's tensors to host memory and back. Storages are emptied and refilled, so every view stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Shelf:
    def __init__(self, keep_values: bool = True) -> None:
        self._keep_values = keep_values
        self._stored: list[tuple[UntypedStorage, int, list[Tensor]]] = []

    def put(self, tensors: Iterable[Tensor], but: Iterable[Tensor] = ()) -> None:
        """Storages that are already empty, or that `but` also uses, stay as they are."""
        spared = {tensor.untyped_storage().data_ptr() for tensor in but}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        leaving = [storage for address, storage in storages.items() if storage.nbytes() and address not in spared]
        for storage in leaving:
            copies = [*map(_copy_to_host, _pieces(storage))] if self._keep_values else []
            self._stored.append((storage, storage.nbytes(), copies))
        if on_gpu := any(storage.device.type == "cuda" for storage in leaving):
            torch.cuda.synchronize()
        for storage in leaving:
            storage.resize_(0)
        if on_gpu:
            torch.cuda.empty_cache()

    def take(self) -> None:
        while self._stored:
            storage, size, copies = self._stored.pop()
            storage.resize_(size)
            for piece, copy in zip(_pieces(storage), copies, strict=self._keep_values):
                piece.copy_(copy, non_blocking=True)


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    """Powers of two, since torch rounds each pinned allocation up to one."""
    size = storage.nbytes()
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split([1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1])


def _copy_to_host(piece: Tensor) -> Tensor:
    return torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda).copy_(piece, non_blocking=True)
