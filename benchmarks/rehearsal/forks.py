"""Runs each rank in a fresh fork of this process, which has imported the libraries."""

import gc
import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from itertools import batched
from multiprocessing.connection import Connection

from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.errors import TrainingError
from moe.errors import InputError


def in_forks[T](work: Callable[[int], T], ranks: Sequence[int]) -> dict[int, T]:
    """The result of `work` for each rank. It raises the first error of any of them."""
    context = multiprocessing.get_context("fork")
    results = {}
    for batch in batched(ranks, usable_cores()):
        running = []
        for rank in batch:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_and_send, args=(work, rank, writer), daemon=True)
            process.start()
            writer.close()
            running.append((rank, process, reader))
        for rank, process, reader in running:
            try:
                results[rank] = reader.recv()
            except EOFError:
                results[rank] = TrainingError(f"rank {rank} crashed")
            process.join()
        for result in results.values():
            if isinstance(result, Exception):
                raise result
    return results


def _run_and_send(work: Callable[[int], object], rank: int, writer: Connection) -> None:
    # Without the garbage collector a figure repeats exactly, and a tensor that only a cycle holds counts as a leak.
    gc.disable()
    try:
        writer.send(work(rank))
    except InputError as error:
        writer.send(error)
    except Exception:  # Some of torch's errors cannot be pickled.
        writer.send(TrainingError(f"rank {rank} failed:\n{traceback.format_exc()}"))
