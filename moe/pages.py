"""Where each row's tokens lie in a paged cache. All layers' caches share this."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe.decode_rows import DecodeRows

PAGE_TOKENS = 16
SPARE_PAGE = 0
"""No row owns this page. Rows that only pad a batch, or have ended, write to it."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def places_of(positions: Tensor, pages: Tensor, prompt_lengths: Tensor) -> Tensor:
    """The index in the cache of each of `[rows, n]` positions.

    A row lists its prompt's pages and then its own. Its own tokens start a new page, so rows can share all the others.
    """
    prompt_lengths = prompt_lengths[:, None]
    positions = torch.where(positions < prompt_lengths, positions, positions + -prompt_lengths % PAGE_TOKENS)
    return pages.gather(1, positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS


class PageTable(NamedTuple):
    """What one decode step reads and writes. Each tensor has an entry for each row."""

    pages: Tensor
    prompt_lengths: Tensor
    lengths: Tensor
    """With the prompt and the newest token."""
    newest_places: Tensor


class Joining(NamedTuple):
    """The prompts that are being prefilled, and where they go."""

    prompts: DecodeRows
    places: Tensor
    """`[prompts, longest prompt]`: each token's index in the cache."""
    first_rows: Tensor
    """For each prompt, the first of the rows that continue it."""
