"""Train a tiny MoE on Ray with SGLang servers, inject random faults, and audit what the run left.

    python -m benchmarks.soak runs/soak --faults 50 --seed 0

It runs on the CPU, in a network that has nothing but loopback, and signals only processes that it has started. The exit
code is 1 if the job did not recover from a fault, or if the audit finds a problem. See docs/faults.md.
"""

import argparse
import sys
from pathlib import Path

from .faults import draw_faults
from .job import Job, isolate
from .runner import Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the run, its output and the list of faults")
    parser.add_argument("--faults", type=int, default=50, help="how many faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults, their order and their moments")
    parser.add_argument("--mode", choices=["partial", "async"], default="partial", help="the run's rollout.mode")
    parser.add_argument(
        "--hang-seconds",
        type=float,
        default=8,
        help="rollout.hang_seconds, of which the other deadlines are multiples. Raise it on a busy machine",
    )
    parser.add_argument("--audit-only", action="store_true", help="audit the folder of an earlier soak")
    arguments = parser.parse_args()
    if arguments.folder.exists() != arguments.audit_only:
        parser.error(f"{arguments.folder} {'does not exist' if arguments.audit_only else 'exists already'}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.folder.absolute()
    isolate()
    # These load torch, whose threads would keep the process from entering a user namespace.
    from .audit import audit
    from .task import write_task

    if not arguments.audit_only:
        write_task(folder, arguments.mode, arguments.seed, arguments.hang_seconds)
        runner = Runner(Job(folder), folder, patience=30 * arguments.hang_seconds)
        runner.run(draw_faults(arguments.faults, arguments.seed))
    report = audit(folder)
    for name, value in report.figures.items():
        print(f"{name}: {value:g}")
    for problem in report.problems:
        print(f"Problem: {problem}")
    print("The soak failed." if report.problems else "Every prompt is accounted for.")
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
