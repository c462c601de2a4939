"""Cuts the head's logits down to the ids that the engine could have sampled."""

import numpy as np
from torch import Tensor

from megatron_rl.actor.transfers import to_device
from rollout.sampling_mask import SamplingMask

# Its exponential is 0. Minus infinity would give NaNs in the entropy, and on a tensor rank that holds none of a set.
_LEFT_OUT = -1e9


class Truncation:
    """The sampling mask of a pack's targets, for one tensor rank's slice of the vocabulary.

    The ids stay in host memory, and only one chunk's are on the device at a time.
    """

    def __init__(self, mask: SamplingMask, first_token: int) -> None:
        self._sizes = mask.sizes
        self._ids = np.asarray(mask.ids)
        self._offsets = mask.offsets()
        self._first_token = first_token

    def apply(self, rows: slice, logits: Tensor) -> None:
        """Overwrites the logits of these targets outside their sets."""
        sizes = self._sizes[rows]
        width = logits.shape[1]
        columns = self._ids[self._offsets[rows.start] : self._offsets[rows.start + len(sizes)]] - self._first_token
        places = np.arange(len(sizes)).repeat(sizes) * width + columns
        kept, has_set = to_device(logits.device, places[(columns >= 0) & (columns < width)], sizes > 0)
        kept_logits = logits.view(-1).index_select(0, kept)
        logits.masked_fill_(has_set[:, None], _LEFT_OUT)
        logits.view(-1).scatter_(0, kept, kept_logits)
