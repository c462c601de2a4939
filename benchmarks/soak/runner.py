"""Injects the faults one by one, starts the job again when it ends, and keeps a journal for the audit."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGUSR1
from typing import Any

import psutil

from .faults import Fault
from .job import Job
from .watch import Watch

_STEPS_TO_RECOVER = 3
"""A step or two may still end on what the victim did before the fault."""
_PHASE_POLL_SECONDS = 0.003
_MOST_FAILURES = 5


class _JobFailedError(Exception):
    """The job has ended by itself, or is stuck."""


class Runner:
    def __init__(self, job: Job, folder: Path, patience: float) -> None:
        """`patience` is how many seconds the job may take to make steps again, or to stop."""
        self._job = job
        self._watch = Watch(folder / "run")
        self._journal = folder / "journal.jsonl"
        self._patience = patience
        self._began = time.monotonic()
        self._step_at_fault = 0
        self._failures = 0

    def run(self, faults: Sequence[Fault]) -> None:
        """The soak ends as a job does at its time limit."""
        self._record("plan", f"{len(faults)} faults are planned", faults=len(faults))
        self._job.start()
        try:
            for number, fault in enumerate(faults, 1):
                self._inject(fault, "fault", f"Fault {number}")
                if fault.ends_job:
                    self._job.start()
            self._inject(Fault("driver", SIGUSR1, "rollout"), "end", "The end")
        except _JobFailedError:
            self._record("problem", f"gave up after {_MOST_FAILURES} failures")
        finally:
            self._job.kill()

    def _inject(self, fault: Fault, kind: str, name: str) -> None:
        victims = self._victims_of_working_job(fault)
        phase = "recovery" if fault.moment == "recovery" else self._watch.phase()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(fault.signal)
        self._step_at_fault = self._watch.step()
        details = {"target": fault.target, "signal": fault.signal.name, "phase": phase}
        self._record(kind, f"{name}: {fault}, in the {phase} after step {self._step_at_fault}", **details)
        if fault.ends_job:
            self._check_ending(fault)

    def _victims_of_working_job(self, fault: Fault) -> list[psutil.Process]:
        """A job that fails is a problem. It is started again, so that one soak can find several."""
        while True:
            try:
                return self._wait_for_moment(fault)
            except _JobFailedError as failure:
                self._record("problem", str(failure))
                self._clean_up()
                self._failures += 1
                if self._failures == _MOST_FAILURES:
                    raise
                self._job.start()

    def _wait_for_moment(self, fault: Fault) -> list[psutil.Process]:
        """Returns the fault's victims."""
        if fault.moment == "recovery":
            time.sleep(fault.delay)
            return self._wait_for(f"a {fault.target}", lambda: self._job.victims(fault.target, fault.choice))
        self._wait_for("new steps", lambda: self._watch.step() >= self._step_at_fault + _STEPS_TO_RECOVER)
        # Steps go on while a server is replaced, and one that is still starting takes part in no phase.
        syncs = self._watch.syncs()
        self._wait_for("every server", lambda: all(self._watch.syncs()[log] > syncs[log] for log in syncs), 0.5)

        def victims_in_phase() -> list[psutil.Process]:
            # Looking for them takes longer than a tiny model's phases, so it comes first.
            victims = self._job.victims(fault.target, fault.choice)
            self._wait_for("the next phase", lambda: self._watch.phase() != fault.moment, _PHASE_POLL_SECONDS)
            self._wait_for(f"the {fault.moment}", lambda: self._watch.phase() == fault.moment, _PHASE_POLL_SECONDS)
            time.sleep(fault.delay)
            return victims if all(victim.is_running() for victim in victims) else []

        return self._wait_for(f"a {fault.target}", victims_in_phase)

    def _wait_for[T](self, what: str, look: Callable[[], T], every: float = 0.1) -> T:
        deadline = time.monotonic() + self._patience
        while (code := self._job.exit_code()) is None:
            if found := look():
                return found
            if time.monotonic() > deadline:
                raise _JobFailedError(f"the job is stuck: waited {self._patience:g} s for {what}")
            time.sleep(every)
        raise _JobFailedError(f"the job ended by itself, with code {code}")

    def _check_ending(self, fault: Fault) -> None:
        deadline = time.monotonic() + self._patience
        while (code := self._job.exit_code()) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        # A job that is still starting has nothing to save, and simply dies of the signal.
        must_save = fault.signal != SIGKILL and fault.moment != "recovery"
        if code is None:
            self._record("problem", f"the job was still running {self._patience:g} s after {fault}")
        elif code != 128 + fault.signal and (must_save or code != -fault.signal):
            self._record("problem", f"the job ended with code {code} after {fault}")
        elif must_save and self._watch.saved_step() < self._watch.step():
            self._record("problem", f"the job did not save step {self._watch.step()} after {fault}")
        self._clean_up()

    def _clean_up(self) -> None:
        if self._job.exit_code() is not None and (leftovers := self._job.leftovers()):
            self._record("problem", f"the job left processes behind: {', '.join(leftovers)}")
        self._job.kill()

    def _record(self, kind: str, text: str, **details: Any) -> None:
        seconds = round(time.monotonic() - self._began, 1)
        with self._journal.open("a") as journal:
            journal.write(json.dumps({"kind": kind, "seconds": seconds, "text": text, **details}) + "\n")
        self._job.note(text)
        print(f"{seconds:6.0f} s  {'Problem: ' if kind == 'problem' else ''}{text}", flush=True)
