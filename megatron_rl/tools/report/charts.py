"""The report's Plotly figures."""

import html
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from megatron_rl.tools.report.history import History

_CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    "reward/mean": ("Reward", {}),
    "eval/accuracy": ("Held-out accuracy", {"tickformat": ".0%"}),
    "rollout/length": ("Response length, in tokens", {}),
    "train/entropy": ("Entropy", {}),
    "train/grad_norm": ("Gradient norm", {}),
    "mismatch/kl": ("Engine against trainer, KL", {"type": "log", "exponentformat": "e"}),
    "train/kl": ("KL to the reference", {}),
    "router/imbalance_max": ("Busiest expert's load, over an even one", {}),
}
"""The metrics that get a chart, each with its title and the options of its y axis."""
_PHASES = ("rollout", "train", "sync", "eval")
_MAX_MARKERS = 60
_GRID = {"gridcolor": "#e8e8e8", "zeroline": False, "automargin": True}


class Chart(NamedTuple):
    title: str
    figure: go.Figure


def run_colour(number: int) -> str:
    return str(qualitative.D3[number % len(qualitative.D3)])


def curves(runs: Sequence[History]) -> Iterator[Chart]:
    """One chart for each metric that any of the runs has, with all runs overlaid."""
    for metric, (title, axis) in _CURVES.items():
        yield from _overlay(runs, title, [run.series(metric) for run in runs], axis)
    losses = [{row["step"]: row.get("train/loss") for row in run.metrics if "sft/epoch" in row} for run in runs]
    yield from _overlay(runs, "Supervised loss", losses, {})
    names = dict.fromkeys(name for run in runs for row in run.metrics for name in row)
    domains = [name for name in names if name.startswith("eval/domain/") and name.endswith("/accuracy")]
    if len(domains) > 1:
        for metric in domains:
            title = f"Held-out accuracy: {metric.removeprefix('eval/domain/').removesuffix('/accuracy')}"
            yield from _overlay(runs, title, [run.series(metric) for run in runs], {"tickformat": ".0%"})


def phase_times(run: History) -> Iterator[Chart]:
    """Stacked bars of the time that each step spent in each phase, if the run has recorded any."""
    figure = _figure(barmode="stack", bargap=0.1 if len(run.metrics) < _MAX_MARKERS else 0, showlegend=True)
    for phase, colour in zip(_PHASES, qualitative.Safe, strict=False):
        if series := run.series(f"time/{phase}"):
            marker = {"color": colour, "line": {"width": 0}}
            figure.add_bar(x=list(series), y=list(series.values()), name=phase, marker=marker)
    if figure.data:
        yield Chart("Seconds in each phase", figure)


def expert_load(run: History) -> Iterator[Chart]:
    """Heat maps of each expert's load in each layer, for a few steps on one colour scale. A slider picks the step."""
    rows = run.expert_loads()
    if not rows:
        return
    # Scaled so that an even load is 1.
    loads = [np.array(row["load"], float) * len(row["load"][0]) for row in rows]
    figure = _figure(hovermode="closest")
    # White is an even load, however far the busiest expert is above it.
    top = max(2.0, *(np.nan_to_num(load).max() for load in loads))
    scale = {"colorscale": [[0, "#2166ac"], [1 / top, "#f7f7f7"], [1, "#b2182b"]], "zmin": 0, "zmax": top}
    hover = "layer %{y}, expert %{x}: %{z:.2f}<extra></extra>"
    for row, load in zip(rows, loads, strict=True):
        shown = {"visible": row is rows[-1], "hovertemplate": hover, "colorbar": {"thickness": 10}}
        figure.add_heatmap(z=load.round(3).tolist(), y=[str(layer) for layer in row["layer"]], **scale, **shown)
    choices = [{"label": row["step"], "args": ["visible", [other is row for other in rows]]} for row in rows]
    slider = {"steps": choices, "active": len(rows) - 1, "currentvalue": {"prefix": "step "}, "pad": {"t": 30}}
    figure.update_layout(sliders=[slider])
    figure.update_xaxes(title="expert", showgrid=False, dtick=1 if loads[-1].shape[1] <= 16 else None)
    figure.update_yaxes(title="layer", showgrid=False, type="category")
    yield Chart("Each expert's load, over an even one", figure)


def _overlay(
    runs: Sequence[History], title: str, values: Sequence[dict[int, float | None]], axis: dict[str, Any]
) -> Iterator[Chart]:
    """One chart with a line for each run, unless no run has values.

    Crosses show where the guard tripped, and dotted lines show where stages begin.
    """
    if not any(values):
        return
    figure = _figure(showlegend=len(runs) > 1).update_yaxes(**axis)
    for number, (run, series) in enumerate(zip(runs, values, strict=True)):
        # Plotly interprets some HTML tags in any text.
        name = html.escape(run.name, quote=False)
        mode = "lines+markers" if len(series) <= _MAX_MARKERS else "lines"
        style = {"line": {"color": run_colour(number), "width": 1.5}, "marker": {"size": 5}}
        figure.add_scatter(x=list(series), y=list(series.values()), name=name, mode=mode, **style)
        tripped = [step for step, trips in run.series("guard/tripped").items() if trips and step in series]
        if tripped:
            cross = {"marker": {"symbol": "x", "size": 9, "color": "#d00"}, "mode": "markers", "showlegend": False}
            figure.add_scatter(x=tripped, y=[series[step] for step in tripped], name=f"{name}: guard", **cross)
        for start in filter(None, run.stage_starts.values()):
            figure.add_vline(start, line={"color": run_colour(number), "width": 1, "dash": "dot"})
    yield Chart(title, figure)


def _figure(**layout: Any) -> go.Figure:
    shared = {
        "template": "none",
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 11},
        "hovermode": "x unified",
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "xaxis": _GRID | {"title": {"text": "step", "standoff": 4}},
        "yaxis": _GRID,
    }
    return go.Figure(layout=shared | layout)
