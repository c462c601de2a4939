"""Runs an experiment's jobs side by side, each on one thread, and keeps their results so that it can resume."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_rl.utils.cores import usable_cores

SEEDS = (1, 2, 3)
"""Settings were chosen on seed 0, which no reported run uses."""
ONE_THREAD = {"trainer.threads": 1, "reward.workers": 1}

type Settings = dict[str, Any]
type Result = dict[str, Any]
type Job = Callable[[Path], Result]
"""Takes a folder for its run. It must pickle, as a `partial` of a module's function does."""


def command_line(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="for the runs; the command resumes")
    parser.add_argument("--plot", type=Path, help="write the curves to this PNG file")
    return parser.parse_args()


def run_jobs[Key: tuple[Any, ...]](folder: Path, jobs: Mapping[Key, Job], at_once: int = 0) -> dict[Key, Result]:
    """Each job's result. Its key names its run's folder, and its log and its result lie beside that.

    By default, one job runs on each core.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(at_once or usable_cores(), multiprocessing.get_context("spawn")) as pool:
        futures = {key: pool.submit(_result_of, job, run_folder(folder, key)) for key, job in jobs.items()}
        return {key: future.result() for key, future in futures.items()}


def run_folder(folder: Path, key: tuple[object, ...]) -> Path:
    return folder / "-".join(map(str, key)).replace(" ", "-").replace(",", "").lower()


def _result_of(job: Job, folder: Path) -> Result:
    file = Path(f"{folder}.json")
    if not file.exists():
        with _output_to(Path(f"{folder}.log")):
            result = job(folder)
        file.write_text(json.dumps(result))
        print("Finished", folder.name, flush=True)
    return dict(json.loads(file.read_text()))


@contextmanager
def _output_to(file: Path) -> Iterator[None]:
    with file.open("a") as log, redirect_stdout(log), redirect_stderr(log):
        yield


def column(rows: Iterable[Mapping[str, Any]], name: str) -> NDArray[np.float64]:
    """A metric's values, from the steps that have it."""
    return np.array([row[name] for row in rows if name in row], np.float64)


def by_seed(values: Iterable[float], form: str = ".1%") -> str:
    """The mean, and then each seed's value."""
    each = list(values)
    return f"{np.mean(each):{form}} ({', '.join(format(value, form) for value in each)})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the manual has it."""
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print()
