"""The job's processes: starting them, finding a victim among them, and finding those that outlive the job."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from megatron_rl.utils.lifetime import end_with_parent

from .faults import Target

_ROOT = Path(__file__).parents[2]
_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 30
_TITLES = {
    "server": "rollout.sglang.launcher",
    "rank": "ray::_Member",
    "grader": "megatron_rl.rewards.worker",
    "grader pool": "ray::_NodeGraders",
    "reader": "ray::_ReaderActor",
}


def isolate() -> None:
    """Moves this process into a network with nothing but loopback, and makes it adopt its descendants' orphans.

    So all that the job ever starts stays a descendant of this process, and nothing else on the machine is one.
    """
    user = os.geteuid()
    group = os.getegid()
    if user != 0:
        os.unshare(os.CLONE_NEWUSER)
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    os.unshare(os.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt orphans")


class Job:
    """`megatron-rl train CONFIG`, which can be started again and again. The process must be isolated first."""

    def __init__(self, folder: Path) -> None:
        self._command = [sys.executable, "-m", "megatron_rl", "train", str(folder / "job.yaml")]
        self._output = folder / "output.log"
        self._grades = folder / "graded.jsonl"
        # The tests' start-up file makes imports cheaper, and they are most of the cost of a restart.
        scans = folder / "scans"
        scans.mkdir(exist_ok=True)
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(_ROOT), str(_ROOT / "tests/support/startup")]),
            "MEGATRON_RL_TEST_SCANS": str(scans),
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONUNBUFFERED": "1",
        }
        self._environment.pop("RAY_ADDRESS", None)

    def start(self) -> None:
        with self._output.open("a") as output:
            self._driver = psutil.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=end_with_parent,  # However the soak ends, the job must not train on.
            )

    def exit_code(self) -> int | None:
        return self._driver.poll()

    def note(self, text: str) -> None:
        """Puts a line among the job's own, so that its output shows what it was reacting to."""
        with self._output.open("a") as output:
            output.write(f"[soak] {text}\n")

    def victims(self, target: Target, choice: float) -> list[psutil.Process]:
        """The processes that a fault would hit now. There are none while the job has not started any of the kind."""
        if target == "driver":
            return [self._driver]
        if target == "job":
            return list(_titles(psutil.Process()))
        titles = _titles(self._driver)
        wanted = _TITLES[target.removesuffix(" process")]
        found = [process for process, title in titles.items() if wanted in title]
        found = [process for process in found if _parent_of(process) not in found]  # A fork has its parent's title.
        if target == "grader":  # Until then it may be importing the reward, for which the run waits ten minutes.
            found = [process for process in found if self._has_graded(process)]
        if not found:
            return []
        index, rest = divmod(choice * len(found), 1)
        victim = found[int(index)]
        if not target.startswith("server"):
            return [victim]
        parts = [victim, *(process for process, title in _titles(victim).items() if "resource_tracker" not in title)]
        return parts if target == "server" else [parts[int(rest * len(parts))]]

    def _has_graded(self, grader: psutil.Process) -> bool:
        return self._grades.exists() and f'"grader": {grader.pid},' in self._grades.read_text()

    def leftovers(self) -> list[str]:
        """After the driver has ended: the processes that do not follow it."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while (titles := _titles(psutil.Process())) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [title[:100] for title in titles.values()]

    def kill(self) -> None:
        while processes := psutil.Process().children(recursive=True):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._driver.wait()
            psutil.wait_procs(processes, timeout=1)  # This reaps the adopted ones.


def _titles(ancestor: psutil.Process) -> dict[psutil.Process, str]:
    """The command line of each living descendant, by rising id."""
    titles = {}
    with suppress(psutil.NoSuchProcess):
        for process in sorted(ancestor.children(recursive=True), key=lambda each: each.pid):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    titles[process] = " ".join(process.cmdline()).strip()
    return titles


def _parent_of(process: psutil.Process) -> psutil.Process | None:
    try:
        return process.parent()
    except psutil.NoSuchProcess:
        return None
