"""Objectives that go wrong inside one update. A tiny run calls its objective once an update on each rank."""

import os
import signal
from itertools import count
from pathlib import Path

import torch

FLAG_VARIABLE = "MEGATRON_RL_TEST_FLAG"
_calls = count(1)


def plain(logprobs, old_logprobs, advantages):
    return -(logprobs - old_logprobs).exp() * advantages


def freezes_the_last_rank_once(logprobs, old_logprobs, advantages):
    """In the fourth update. In the third, the checkpoint of step 2 may still be in the making."""
    flag = Path(os.environ[FLAG_VARIABLE])
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    if next(_calls) == 4 and is_last and not flag.exists():
        flag.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    return plain(logprobs, old_logprobs, advantages)


def is_not_finite_once(logprobs, old_logprobs, advantages):
    """In the third update."""
    return plain(logprobs, old_logprobs, advantages) * (torch.nan if next(_calls) == 3 else 1)
