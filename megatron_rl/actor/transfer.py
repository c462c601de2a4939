"""Copies from the host to a rank's device that do not make the host wait."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all the work that is queued there. One from pinned memory joins the queue."""
    values = torch.from_numpy(array)
    if device.type == "cpu":
        return values
    pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    return pinned.copy_(values).to(device, non_blocking=True)
