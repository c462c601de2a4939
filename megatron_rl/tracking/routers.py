"""Router metrics: turns each rank's sums into statistics for each MoE layer, and summarises those."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from more_itertools import map_reduce
from numpy.typing import NDArray

from megatron_rl.algorithms.totals import Metrics

type RouterStats = dict[str, NDArray[Any]]
"""Router statistics by name. Each array has one entry for each MoE layer."""


class RouterSums(NamedTuple):
    """One rank's weighted sums over the tokens that it routed in one layer."""

    layer: int
    load: NDArray[np.float64]
    rows: float
    entropy: float
    agreement: float
    """How far the trainer's routes agree with the engine's. NaN if the engine recorded none."""
    drift: float
    weight_drift: float
    """How far the router's weights have moved. This is not a sum: every rank with the layer has the same value."""


def router_stats(all_sums: Iterable[RouterSums]) -> RouterStats:
    """Adds up all ranks' sums for each layer, and turns them into means, expert loads and imbalance."""
    layers = map_reduce(sorted(all_sums, key=attrgetter("layer")), attrgetter("layer"))
    if not layers:
        return {}

    def total(name: str) -> NDArray[np.float64]:
        return np.array([sum(getattr(sums, name) for sums in ranks) for ranks in layers.values()])

    load = total("load") / total("load").sum(1, keepdims=True)
    figures = {
        "layer": np.array(list(layers)),
        "load": load,
        "imbalance": load.max(1) * load.shape[1],
        "dead_experts": (load == 0).sum(1),
        **{name: total(name) / total("rows") for name in ("entropy", "agreement", "drift")},
        "weight_drift": np.array([ranks[0].weight_drift for ranks in layers.values()]),
    }
    if np.isnan(figures["agreement"]).any():
        del figures["agreement"]
    return figures


def summarise(figures: RouterStats) -> Metrics:
    """The `router/...` metrics: means over the layers, and the worst layer where one is enough to harm a model."""
    summary = {f"router/{name}": float(each.mean()) for name, each in figures.items() if name not in ("layer", "load")}
    if figures:
        summary["router/dead_experts"] = int(figures["dead_experts"].sum())
        summary["router/imbalance_max"] = float(figures["imbalance"].max())
    if "agreement" in figures:
        summary["router/agreement_min"] = float(figures["agreement"].min())
    return summary


def by_layer(figures: RouterStats) -> Metrics:
    """The statistics as one named scalar for each layer, for TensorBoard and Weights & Biases."""
    return {
        f"router_{name}/layer_{layer:02}": float(value)
        for name, values in figures.items()
        if name not in ("layer", "load")
        for layer, value in zip(figures["layer"], values, strict=True)
    }
