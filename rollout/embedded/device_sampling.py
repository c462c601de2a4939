"""Sampling in which each row has its own settings, no shape depends on a value, and the host is never asked."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_BLOCK = 256
_BELOW_ONE = 1 - 1e-12


def truncated(probabilities: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """Zero the tokens outside each row's top-k and top-p. No row that has a limit keeps more than `candidates`."""
    best, tokens = probabilities.topk(candidates)
    top_k = top_k[:, None]
    top_p = top_p[:, None]
    is_kept = (best.cumsum(-1) - best <= top_p) | (top_p == 1)
    is_kept &= torch.arange(candidates, device=best.device) < top_k
    has_no_limit = (top_k >= probabilities.shape[-1]) & (top_p == 1)
    return (probabilities * has_no_limit).scatter_(-1, tokens, best * is_kept)


def inverted(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The token at which each row's distribution reaches its draw, and the sum of the row's weights.

    It finds a block of tokens and then a token in it, which spares a running sum in fp64 over the whole vocabulary.
    """
    vocabulary = weights.shape[-1]
    blocks = _in_blocks(weights, _BLOCK)
    block, within, total = _search(blocks.sum(-1), draws[:, None])
    offset, _, _ = _search(blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0], within)
    return (block * _BLOCK + offset).clamp_(max=vocabulary - 1)[:, 0], total[:, 0]


def packed_bits(is_kept: Tensor) -> Tensor:
    """Eight tokens in each byte, the first in the lowest bit."""
    shifts = torch.arange(8, device=is_kept.device, dtype=torch.uint8)
    return (_in_blocks(is_kept.to(torch.uint8), 8) << shifts).sum(-1, dtype=torch.uint8)


def set_bits(packed: Tensor, nonzero_bytes: int) -> NDArray[np.int64]:
    """The numbers of the set bits, in order. Only the bytes that have any travel to the host, in one copy."""
    flat = packed.flatten()
    places = flat.nonzero_static(size=nonzero_bytes)[:, 0]
    found, values = np.divmod((places * 256 + flat[places]).cpu().numpy(), 256)
    bits = np.flatnonzero(np.unpackbits(values.astype(np.uint8), bitorder="little"))
    return found[bits // 8] * 8 + bits % 8


def _in_blocks(rows: Tensor, size: int) -> Tensor:
    missing = -rows.shape[-1] % size
    return (F.pad(rows, (0, missing)) if missing else rows).unflatten(-1, (-1, size))


def _search(weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entry in which this fraction of each row's total falls, how far into that entry, and the total."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    targets = fractions.clamp(0, _BELOW_ONE) * total
    entry = torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[-1] - 1)
    return entry, 1 - (cumulative.gather(-1, entry) - targets) / weights.gather(-1, entry), total
