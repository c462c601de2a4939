"""The job's reward. It also logs each grade, since the run itself keeps no record of a group that it filters out."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import psutil


def logged_reward(response: str, row: dict[str, Any], step: int) -> float:
    reward = 0.5 if row["tied"] else zlib.crc32(response.encode()) / 2**32
    # Each start of the ranks has a raylet of its own, which tells a step that is made again from its first attempt.
    raylet = psutil.Process(psutil.Process(os.getppid()).ppid())
    attempt = f"{raylet.pid} {raylet.create_time()}"
    grade = {"attempt": attempt, "grader": os.getpid(), "step": step, "row": row["number"], "reward": reward}
    with Path(row["log"]).open("ab", buffering=0) as log:
        log.write(json.dumps(grade).encode() + b"\n")
    return reward
