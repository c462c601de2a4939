"""BroRL's account of why wide groups help (arXiv 2510.01180): its mass balance, and its simulation on one softmax.

Usage: python benchmarks/brorl_mass.py [PLOT.png]
"""

import json
import sys
from typing import NamedTuple

import torch
from torch import Tensor

TOKENS = 128_000
CORRECT = 10_000
STEPS = 1000
DRAWS = (4, 8, 16, 512, 51_200)


class Balance(NamedTuple):
    """The first-order change in the correct tokens' mass, in units of the rate over the number of draws."""

    sampled_correct: float
    sampled_wrong: float
    unsampled: float
    """The only term that can be negative. It vanishes as the draws cover the distribution."""


def mass_balance(p: Tensor, correct: Tensor, sampled: Tensor, right: float = 1.0, wrong: float = -1.0) -> Balance:
    """`correct` and `sampled` mark tokens. `right` and `wrong` are the rewards."""
    positive = p[correct].sum()
    negative = p[~correct].sum()
    mean_reward = right * p[correct & sampled].sum() + wrong * p[~correct & sampled].sum()

    def squares(tokens: Tensor) -> Tensor:
        return p[tokens].square().sum()

    return Balance(
        float((right - mean_reward) * negative * squares(correct & sampled)),
        float((mean_reward - wrong) * positive * squares(~correct & sampled)),
        float(mean_reward * (positive * squares(~correct & ~sampled) - negative * squares(correct & ~sampled))),
    )


class Trace(NamedTuple):
    mass: list[float]
    gained: list[float]
    """The share of correct tokens that are above their start."""
    worst_drop: list[float]


def simulate(draws: int, seed: int = 0) -> Trace:
    generator = torch.Generator().manual_seed(seed)
    logits = torch.zeros(TOKENS)
    logits[:CORRECT] = 3
    logits[0] = 5
    start = logits.softmax(0)[:CORRECT]
    trace = Trace([], [], [])
    optimizer = torch.optim.Adam([logits.requires_grad_()], lr=1e-3, fused=True)
    for _ in range(STEPS):
        p = logits.softmax(0)
        cumulative = p.detach().cumsum(0)
        uniform = torch.rand(draws, generator=generator) * cumulative[-1]
        drawn = torch.searchsorted(cumulative, uniform).clamp(max=TOKENS - 1)
        rewards = torch.where(drawn < CORRECT, 1.0, -1.0)
        optimizer.zero_grad()
        # Probabilities, as in the paper, and not their logarithms.
        (-(rewards - rewards.mean()) * p.index_select(0, drawn)).mean().backward()
        optimizer.step()
        now = logits.detach().softmax(0)[:CORRECT]
        trace.mass.append(now.sum().item())
        trace.gained.append((now > start).float().mean().item())
        trace.worst_drop.append((now - start).min().clamp(max=0).item())
    return trace


def plot(traces: dict[int, Trace], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    titles = ("Mass of the correct tokens", "Share of them that gained", "Worst drop of one")
    for number, (axes, title) in enumerate(zip(figure.subplots(1, 3), titles, strict=True)):
        for draws, trace in traces.items():
            axes.plot(trace[number], label=f"N = {draws:,}")
        axes.set(title=title, xlabel="step")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    traces = {draws: simulate(draws) for draws in DRAWS}
    for draws, trace in traces.items():
        print(json.dumps({"draws": draws, **{name: values[-1] for name, values in trace._asdict().items()}}))
    if sys.argv[1:]:
        plot(traces, sys.argv[1])
