"""Counts the cores that this process may use, without importing torch."""

import math
import os
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, less what the affinity mask or a container's quota withholds."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
