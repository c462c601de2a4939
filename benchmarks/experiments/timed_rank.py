"""Trains as one of torchrun's ranks, and writes how long it computed in each update before it met the other ranks.

The ranks wait for each other when they sum their gradients, so `time/train` shows only the slowest one.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import megatron_rl
from megatron_rl.actor.compat import import_megatron


def main(config: Path, seconds_folder: Path) -> None:
    import_megatron(torch.device("cpu"))
    from megatron_rl.actor import optimizer

    starts = []
    seconds = []
    zero_grad = optimizer.Optimizer.zero_grad
    sum_gradients = optimizer._sum_gradients

    def begin(self: optimizer.Optimizer) -> None:
        zero_grad(self)
        starts.append(time.perf_counter())

    def end(*arguments: Any, **options: Any) -> None:
        seconds.append(time.perf_counter() - starts[-1])
        sum_gradients(*arguments, **options)

    with (
        mock.patch.object(optimizer.Optimizer, "zero_grad", begin),
        mock.patch.object(optimizer, "_sum_gradients", end),
    ):
        megatron_rl.train(config)
    (seconds_folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
