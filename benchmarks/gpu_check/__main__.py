"""Check that training works on one GPU, offline and in under 10 minutes, and write the results to one JSON file.

It installs nothing. It uses Transformer Engine, SGLang, Ray and TRL where they are installed, and says what it left
out. Without a GPU it runs on the CPU. The exit code is 1 if a check failed or timed out.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .catalog import CHECKS, CPU_SECONDS, MACHINE, Check
from .report import Report
from .runner import Runner

NAMES = [check.name for check in CHECKS]


def check_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in NAMES]:
        raise argparse.ArgumentTypeError(f"there is no check called {unknown[0]!r}. Choose from {', '.join(NAMES)}")
    return names


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return text


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", type=override, metavar="key=value", help="settings for the small training runs")
    add("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="default: %(default)s")
    add("--only", type=check_names, default=NAMES, metavar="CHECK,CHECK", help=f"some of: {', '.join(NAMES)}")
    add("--jobs", type=positive, metavar="N", help="checks that run at once; default: all on a GPU, 1 on a CPU")
    add("--deadline", type=positive, metavar="SECONDS", help="for each check, in place of its own")
    add("--keep", type=Path, metavar="FOLDER", help="keep the runs, logs and the profiler's trace in this new folder")
    return parser


@contextmanager
def scratch_folder(kept: Path | None) -> Iterator[Path]:
    if kept:
        yield kept.absolute()
        return
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def run_checks(checks: list[Check], args: argparse.Namespace, runner: Runner, report: Report) -> None:
    for name, result in runner.run({MACHINE: max(MACHINE.gpu_seconds, args.deadline or 0)}, jobs=1):
        report.machine |= result.figures
        report.add(name, result)
    if runner.stop_signal:
        return
    if MACHINE.name in report.unsuccessful:
        for check in checks:
            report.leave_out(check.name, "the machine check failed, and every other check needs what it tests")
        return

    on_gpu = report.machine["on_gpu"]
    deadlines: dict[Check, float] = {}
    for check in checks:
        if obstacle := check.obstacle(on_gpu, report.versions):
            report.leave_out(check.name, obstacle)
        else:
            deadlines[check] = args.deadline or (check.gpu_seconds if on_gpu else CPU_SECONDS)
    if not report.machine["transformer_engine"]:
        report.leave_out("Transformer Engine", "not installed" if on_gpu else "there is no GPU")

    together = {check: seconds for check, seconds in deadlines.items() if not check.runs_alone}
    alone = {check: seconds for check, seconds in deadlines.items() if check.runs_alone}
    for name, result in runner.run(together, jobs=args.jobs or (len(together) if on_gpu else 1)):
        report.add(name, result)
    for name, result in runner.run(alone, jobs=1):
        report.add(name, result)


def main() -> int:
    parser = argument_parser()
    args = parser.parse_intermixed_args()
    checks = [check for check in CHECKS if check.name in args.only]
    if args.json.exists() and not args.json.is_file():
        parser.error(f"--json: {args.json} is not a regular file")
    if args.keep:
        try:
            args.keep.mkdir(parents=True)
        except OSError as error:
            parser.error(f"--keep: cannot make {args.keep}: {error.strerror}")
    try:
        report = Report(args.json, [check.name for check in (MACHINE, *checks)], args.overrides)
    except OSError as error:
        parser.error(f"--json: cannot write {args.json}: {error.strerror}")
    for name in NAMES:
        if name not in args.only:
            report.leave_out(name, "not named in --only")
    with scratch_folder(args.keep) as folder:
        runner = Runner(folder, args.overrides)
        run_checks(checks, args, runner, report)
    report.finish()
    if runner.stop_signal:
        return 128 + runner.stop_signal
    return 1 if report.unsuccessful else 0


if __name__ == "__main__":
    sys.exit(main())
