"""Reward functions for whole runs on tiny models."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

SLOW_SECONDS = 21
_calls = count(1)


def low_numbers(response, row):
    words = response.split()
    return sum(word.isdigit() and int(word) < 200 for word in words) / max(len(words), 1)


def fails_in_third_step(response, row):
    return 1 / 0 if next(_calls) == 17 else low_numbers(response, row)


def stalls_in_second_step(response, row):
    """Tells the test by a file, and then outlasts it."""
    if next(_calls) == 11:
        Path(row["flag"]).touch()
        time.sleep(600)
    return low_numbers(response, row)


def pauses_at_first(response, row):
    if next(_calls) == 1:
        Path(row["flag"]).touch()
        time.sleep(2)
    return low_numbers(response, row)


def warned_by_slurm_once(response, row):
    """Has Slurm send the signal that comes before a time limit."""
    if next(_calls) == 11 and "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
        subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(600)
    return low_numbers(response, row)


def kills_a_ray_rank_once(response, row):
    if next(_calls) == 25 and not Path(row["flag"]).exists():
        Path(row["flag"]).touch()
        [each for each in psutil.Process().children(True) if each.name().startswith("ray::_Member")][-1].kill()
    return low_numbers(response, row)


def kills_rank_one(response, row):
    if next(_calls) == 25:
        next(each for each in psutil.Process().parent().children() if each.environ().get("RANK") == "1").kill()
    return low_numbers(response, row)


def fills_the_disk_for_a_while(response, row):
    """Step 3 leaves room for part of a checkpoint, step 5 none at all, and step 7 frees the disk."""
    folder, call = Path(row["flag"]).with_name("run"), next(_calls)
    if call == 17:
        (folder / "filler-1").write_bytes(bytes(shutil.disk_usage(folder).free - 300_000))
    if call == 33:
        with suppress(OSError), (folder / "filler-2").open("wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
    if call == 49:
        shutil.copytree(folder / "checkpoints", row["flag"])
        for filler in folder.glob("filler-*"):
            filler.unlink()
    return low_numbers(response, row)


def slow_once(response, row):
    if next(_calls) == 9:
        time.sleep(SLOW_SECONDS)
    return low_numbers(response, row)


def distinct_letters(response, row):
    return len(set(response)) / 26
