"""Softmax attention with its scores written out, for the options that torch's fused kernels lack."""

from dataclasses import dataclass

import torch
from torch import Tensor


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    """Squeeze values smoothly into the range from -cap to cap."""
    return values if cap is None else cap * torch.tanh(values / cap)


@dataclass(frozen=True)
class DotProduct:
    """How the products of queries and keys become attention weights."""

    scale: float
    window: int | None = None
    """The number of keys that a query sees, counting its own. With None, it sees all earlier ones."""
    soft_cap: float | None = None

    def sees(self, distance: Tensor) -> Tensor:
        """Whether a query sees a key that lies this many tokens before it."""
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)

    def scores(self, products: Tensor) -> Tensor:
        return soft_capped(products * self.scale, self.soft_cap)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
        """Attention over `[batch, heads, tokens, head_dim]`. `visible` is `[queries, keys]`."""
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        scores = self.scores(grouped.float() @ keys[:, :, None].float().mT).masked_fill(~visible, -torch.inf)
        weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(keys.shape[1], -1, 1, 1))
        return (weights.to(values.dtype) @ values[:, :, None]).flatten(1, 2)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score in each head's softmax. It has no value, so it only takes weight from the keys."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
