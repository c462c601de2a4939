"""Reward functions that do to their own job what a cluster does."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.toy_rewards import Tally, _call, _cousins, _scancel_in_second_step, low_numbers


def cancels_the_job_once(response, row):
    """In the second step, SIGTERM goes to the driver of a private Ray cluster and to all that it has started."""
    if _call(row) == 11:
        sleeper = subprocess.Popen(["sleep", "600"])
        sleeper.terminate()
        ended = sleeper.wait(20)
        driver = next(each for each in psutil.Process().parents() if each.name() == "raylet").parent()
        job = [*driver.children(recursive=True), driver]
        Path(row["flag"]).write_text("\n".join([str(ended), *(process.name() for process in job)]))
        for process in job:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        time.sleep(600)
    return low_numbers(response, row)


def cancelled_by_slurm_once(response, row):
    _scancel_in_second_step(row)
    return low_numbers(response, row)


def terminates_the_batch_script_once(response, row):
    _scancel_in_second_step(row, "--batch", "--signal=TERM")
    return low_numbers(response, row)


def freezes_a_ray_rank_once(response, row):
    if _call(row) == 25:
        rank = [each for each in _cousins() if each.name().startswith("ray::_Member")][-1]
        Path(row["flag"]).write_text(str(rank.pid))
        rank.send_signal(signal.SIGSTOP)
    return low_numbers(response, row)


def freezes_its_ray_actor_once(response, row):
    """That actor runs all the graders of its node."""
    if _call(row) == 11:
        actor = psutil.Process().parent()
        Path(row["flag"]).write_text(str(actor.pid))
        actor.suspend()
    return low_numbers(response, row)


def freezes_its_ray_actor_and_kills_the_driver(response, row):
    actor = psutil.Process().parent()
    Path(row["flag"]).write_text(str(actor.pid))
    actor.suspend()
    actor.parent().parent().kill()
    time.sleep(600)


class FreezesItsRayActorOnce(Tally):
    def reset(self, row):
        if _call(row) == 11:
            actor = next(each for each in psutil.Process().parents() if each.name().startswith("ray::"))
            Path(row["flag"]).write_text(str(actor.pid))
            actor.suspend()
        return super().reset(row)
