"""Panels of training curves, with a colour for each setting and a line for each seed."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .runs import column

type Rows = Sequence[Mapping[str, Any]]
"""A run's metrics."""

_PANEL_INCHES = (3.3, 2.7)


class Curves:
    def __init__(self, rows: int, columns: int) -> None:
        from matplotlib.figure import Figure  # Only --plot needs the `bench` extra.

        self._figure = Figure(figsize=(columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]), layout="constrained")
        self._panels = iter(self._figure.subplots(rows, columns, squeeze=False).flat)

    def next_panel(self, title: str, x_label: str) -> Any:
        panel = next(self._panels)
        panel.set_title(title, fontsize="medium")
        panel.set_xlabel(x_label)
        return panel

    def add(
        self,
        title: str,
        metric: str,
        runs: Mapping[str, Sequence[Rows]],
        x_label: str = "step",
        x_of: Callable[[Rows], Any] = lambda rows: column(rows, "step"),
        points: int = 100,
        **axes: Any,
    ) -> None:
        """A curve with more than `points` steps shows the means of neighbouring ones."""
        panel = self.next_panel(title, x_label)
        for colour, (name, seeds) in enumerate(runs.items()):
            for rows in seeds:
                measured = [row for row in rows if metric in row]
                x, y = (_means(values, points) for values in (x_of(measured), column(measured, metric)))
                panel.plot(x, y, f"C{colour}", lw=1.2, alpha=0.75, label=name if rows is seeds[0] else None)
        panel.set(**axes)
        if len(runs) > 1:
            panel.legend(fontsize="small", framealpha=0.5)

    def save(self, target: Path) -> None:
        self._figure.savefig(target, dpi=90)


def _means(values: Any, points: int) -> list[float]:
    return [float(part.mean()) for part in np.array_split(values, min(points, len(values)))]
