"""Router health: from each rank's sums to figures for each layer, and their summary."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type LayerFigures = dict[str, NDArray[Any]]
"""Each array has one entry for each MoE layer."""


class RouterTally(NamedTuple):
    """One rank's weighted sums over the rows that it routed in one layer."""

    layer: int
    load: NDArray[np.float64]
    rows: float
    entropy: float
    agreement: float
    """NaN without the engine's routes."""
    drift: float
    weight_drift: float
    """Not a sum: it is the same on every rank that holds the layer."""


def layer_figures(tallies: Iterable[RouterTally]) -> LayerFigures:
    by_layer: dict[int, list[RouterTally]] = {}
    for tally in sorted(tallies, key=lambda tally: tally.layer):
        by_layer.setdefault(tally.layer, []).append(tally)
    if not by_layer:
        return {}

    def total(name: str) -> NDArray[np.float64]:
        return np.array([sum(getattr(tally, name) for tally in ranks) for ranks in by_layer.values()])

    load = total("load") / total("load").sum(1, keepdims=True)
    figures = {
        "layer": np.array(list(by_layer)),
        "load": load,
        "imbalance": load.max(1) * load.shape[1],
        "dead_experts": (load == 0).sum(1),
        **{name: total(name) / total("rows") for name in ("entropy", "agreement", "drift")},
        "weight_drift": np.array([ranks[0].weight_drift for ranks in by_layer.values()]),
    }
    if np.isnan(figures["agreement"]).any():
        del figures["agreement"]
    return figures


def summarise(figures: LayerFigures) -> dict[str, float]:
    """Means over layers, and the worst layer where one layer can sink a model."""
    summary = {f"router/{name}": float(each.mean()) for name, each in figures.items() if name not in ("layer", "load")}
    if figures:
        summary["router/dead_experts"] = int(figures["dead_experts"].sum())
        summary["router/imbalance_max"] = float(figures["imbalance"].max())
    if "agreement" in figures:
        summary["router/agreement_min"] = float(figures["agreement"].min())
    return summary


def by_layer(figures: LayerFigures) -> dict[str, float]:
    """One named number for each layer and figure, for trackers that chart scalars."""
    return {
        f"router_{name}/layer_{layer:02}": float(value)
        for name, values in figures.items()
        if name not in ("layer", "load")
        for layer, value in zip(figures["layer"], values, strict=True)
    }
