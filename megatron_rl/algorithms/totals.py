"""Combines figures over micro-batches and ranks."""

from collections.abc import Iterable, Mapping


def combine(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Figures add up, except that of those named `*_peak` the largest counts."""
    totals: dict[str, list[float]] = {}
    for part in parts:
        for name, value in part.items():
            totals.setdefault(name, []).append(value)
    return {name: max(values) if name.endswith("_peak") else sum(values) for name, values in totals.items()}
