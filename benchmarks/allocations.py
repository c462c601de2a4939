"""Measures the memory that tensors take, on a CPU."""

from collections.abc import Callable
from itertools import accumulate

from torch import profiler


def peak_tensor_bytes(work: Callable[[], object]) -> int:
    """The most that `work` has allocated at once, beyond what was there before."""
    with profiler.profile(profile_memory=True, acc_events=True) as trace:
        work()
    assert trace.profiler and trace.profiler.kineto_results
    events = (event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
