"""Runs one save of Megatron's dist_checkpointing in a thread, and turns its failures into a reason."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core.dist_checkpointing import ShardedTensor, serialization
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from megatron_rl.checkpoints.files import Manifest, manifest_of
from megatron_rl.checkpoints.tensors import TENSORS


class AsyncSave:
    """A save in progress. It writes live tensors with no snapshot, so they must not change until it ends."""

    def __init__(self, checkpoint: Path, shards: Sequence[ShardedTensor]) -> None:
        """Start the save. All ranks call this together."""
        self._checkpoint = checkpoint
        self._errors = list[str]()
        self._files: Manifest = {}
        # Megatron would start a process to hold this queue, and it would outlive a killed rank.
        with mock.patch.object(filesystem_async, "get_write_results_queue", queue.Queue):
            self._request = serialization.save(
                {str(number): shard for number, shard in enumerate(shards)},
                str(checkpoint / TENSORS),
                validate_access_integrity=False,  # torch checks that the shards cover each tensor exactly.
                async_sharded_save=True,
                async_strategy="mcore",
            )
        self._thread = threading.Thread(target=self._catching_errors(self._write), name="checkpoint", daemon=True)
        self._thread.start()

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def end(self) -> Manifest | str:
        """Finish the save, on all ranks together. Returns this rank's files, or why it failed."""
        writer = filesystem_async.FileSystemWriterAsync
        # Were rank 0 to raise while it writes the index, the others would be left waiting for it.
        with (
            mock.patch.object(writer, "finish", self._catching_errors(writer.finish)),
            mock.patch.object(serialization, "save_config", self._catching_errors(serialization.save_config)),
            suppress(CheckpointException),  # Raised on every rank. The one that failed has recorded why.
        ):
            for finalize in self._request.finalize_fns:
                finalize()
        return self._errors[-1] if self._errors else self._files

    def _write(self) -> None:
        if self._request.async_fn is None:  # This rank holds only replicas.
            return
        rank, buckets, results = self._request.async_fn_args
        lazy = [(path, key, (objects, _to_host(tensors))) for path, key, (objects, tensors) in buckets]
        log = logging.getLogger(filesystem_async.__name__)
        log.addFilter(self._catch_logged_error)
        try:
            self._request.async_fn(rank, lazy, results)
        finally:
            log.removeFilter(self._catch_logged_error)
        if self._errors:  # torch's zip writer hides the system's reason. One more write brings it out.
            with Path(buckets[0][0]).open("ab") as file:
                file.write(bytes(1 << 20))
        self._files = manifest_of(self._checkpoint, (Path(path) for path, *_ in buckets))

    def _catch_logged_error(self, record: logging.LogRecord) -> bool:
        """A log filter that records errors, because Megatron only logs why a shard failed."""
        if record.levelno >= logging.ERROR:
            self._errors.append(record.getMessage().rpartition("error: ")[2])
        return record.levelno < logging.ERROR

    def _catching_errors(self, write: Callable[..., None]) -> Callable[..., None]:
        def attempt(*args: Any) -> None:
            try:
                write(*args)
            except Exception as error:
                self._errors.append(str(error))

        return attempt


def _to_host[T](tensors: Iterable[tuple[T, Tensor]]) -> Iterator[tuple[T, Tensor]]:
    return ((item, tensor.cpu()) for item, tensor in tensors)
