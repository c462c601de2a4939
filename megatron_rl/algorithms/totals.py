"""Combines metrics over micro-batches and ranks."""

from collections.abc import Iterable, Mapping


def combine(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Sums each metric over the parts. For a metric named `*_peak`, takes the maximum instead."""
    totals: dict[str, list[float]] = {}
    for part in parts:
        for name, value in part.items():
            totals.setdefault(name, []).append(value)
    return {name: max(values) if name.endswith("_peak") else sum(values) for name, values in totals.items()}
