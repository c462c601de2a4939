"""Runs the model over the prefixes of new requests, each distinct one once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe.decode_rows import DecodeRows
from rollout.embedded.decoder import Attend, Decoder
from rollout.types import Ids, Routes

_PREFILL_TOKENS = {"cpu": 2048, "cuda": 32768}


def distinct(prefixes: Sequence[Ids]) -> tuple[list[Ids], list[int]]:
    """The distinct prefixes, and the number of each row's prefix among them."""
    numbers: dict[bytes, int] = {}
    prefix_of_row = [numbers.setdefault(prefix.tobytes(), len(numbers)) for prefix in prefixes]
    return list(dict(zip(prefix_of_row, prefixes, strict=True)).values()), prefix_of_row


def prefill(
    decoder: Decoder, prefixes: Sequence[Ids], rows: DecodeRows, attend: Attend, record: bool
) -> tuple[Tensor, list[Routes]]:
    """The last layer's output for each prefix's last token. With `record`, an MoE also returns each prefix's routes."""
    at_once = max(1, _PREFILL_TOKENS[decoder.device.type] // max(rows.prompt_lengths))
    last_states = []
    prefix_routes: list[Routes] = []
    for start in range(0, len(prefixes), at_once):
        span = slice(start, start + at_once)
        tokens = torch.from_numpy(np.concatenate(prefixes[span])).to(decoder.device)
        hidden, routes = decoder.hidden_states(tokens, rows.begin_prefill(span), attend, record)
        ends = np.cumsum(rows.prompt_lengths[span])
        last_states.append(hidden[(ends - 1).tolist()])
        if routes is not None:
            prefix_routes += np.split(routes, ends[:-1])
    return torch.cat(last_states), prefix_routes
