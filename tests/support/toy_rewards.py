"""Reward functions for whole runs on tiny models."""

import os
import shutil
import subprocess
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

SLOW_SECONDS = 21


def _call(row):
    """Counts calls over all of a job's workers."""
    with Path(row["flag"]).with_name(f"calls{os.environ.get('SLURM_JOB_ID', '')}").open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


def _scancel_in_second_step(row, *options):
    """Has Slurm signal this job, if it is one, and then outlasts it."""
    if _call(row) == 11 and "SLURM_JOB_ID" in os.environ:
        subprocess.run(["scancel", *options, os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(600)


def _cousins():
    return psutil.Process().parent().parent().children()


def low_numbers(response, row):
    words = response.split()
    return sum(word.isdigit() and int(word) < 200 for word in words) / max(len(words), 1)


def fails_in_third_step(response, row):
    return 1 / 0 if _call(row) == 17 else low_numbers(response, row)


def stalls_in_second_step(response, row):
    """Tells the test by a file, and then outlasts it."""
    if _call(row) == 11:
        Path(row["flag"]).touch()
        time.sleep(600)
    return low_numbers(response, row)


def tells_of_its_first_call(response, row):
    Path(row["flag"]).touch()
    return low_numbers(response, row)


def warned_by_slurm_once(response, row):
    """Has Slurm send the signal that comes before a time limit."""
    _scancel_in_second_step(row, "--batch", "--signal=USR1")
    return notes_its_node(response, row)


def kills_a_ray_rank_once(response, row):
    if _call(row) == 25:
        [each for each in _cousins() if each.name().startswith("ray::_Member")][-1].kill()
    return low_numbers(response, row)


def kills_a_reply_reader_once(response, row):
    if _call(row) == 25:
        next(each for each in _cousins() if each.name().startswith("ray::_ReaderAct")).kill()
    return low_numbers(response, row)


def kills_rank_one(response, row):
    if _call(row) == 25:
        next(each for each in _cousins() if each.environ().get("RANK") == "1").kill()
    return low_numbers(response, row)


def fills_the_disk_for_a_while(response, row):
    """Step 3 leaves room for part of a checkpoint, step 5 none at all, and step 7 frees the disk."""
    folder, call = Path(row["flag"]).with_name("run"), _call(row)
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
    if _call(row) == 9:
        time.sleep(SLOW_SECONDS)
    return low_numbers(response, row)


def distinct_letters(response, row):
    return len(set(response)) / 26


def notes_its_node(response, row):
    with Path(row["flag"]).open("a") as file:
        file.write(os.environ.get("SLURMD_NODENAME", "") + "\n")
    return low_numbers(response, row)


def low_numbers_by_token(response, row, tokens):
    return [low_numbers(token, row) for token in tokens]


class Tally:
    """Three turns, each paid for its low numbers. It observes how many there have been."""

    def reset(self, row):
        self.turns = 0
        return "briefly"

    def step(self, response):
        self.turns += 1
        return str(self.turns), round(low_numbers(response, {}) * len(response.split())), self.turns == 3


class Wordy(Tally):
    def step(self, response):
        return "10 11 12 13", *super().step(response)[1:]


class Unpicklable(Tally):
    def reset(self, row):
        self.keepsake = lambda: None
        return super().reset(row)


def by_chance(response, row):
    return float(zlib.crc32(response.encode()) % 1000 < 1000 * row["chance"])


def always_a_half(response, row):
    return 0.5


def prints_its_work(response, row):
    print("grading", response, flush=True)
    return low_numbers(response, row)


def raises_with_the_prompt(response, row):
    raise ValueError(row["prompt"])


def takes_a_moment(response, row):
    time.sleep(0.1)
    return low_numbers(response, row)
