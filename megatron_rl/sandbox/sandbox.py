"""A sandbox for a model's programs: bubblewrap, the user's own wrapper, or by their choice none."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, Self

from megatron_rl.config.reward import SandboxConfig
from megatron_rl.utils.errors import GraderError

START_SECONDS = 60
_MB = 1 << 20
_COMPILE_SECONDS = 30
_COMPILE_MB = 2048
_SCRATCH_MB = 256
# Not all of /usr: container images keep the user's project in /usr/src.
_SYSTEM = (
    *("/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
)
_ENVIRONMENT = {"LC_ALL": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
_WAYS_OUT = (
    "Install bubblewrap where user namespaces are allowed, or name another wrapper in sandbox.command. "
    "sandbox.unsafe=true runs the model's programs with your files and network in reach"
)


class Outcome(NamedTuple):
    code: int
    limit: str | None
    """The one that it broke."""
    output: str
    errors: str

    @property
    def succeeded(self) -> bool:
        return self.code == 0 and self.limit is None


@cache
def inside_source(name: str) -> str:
    return files("megatron_rl.sandbox.inside").joinpath(f"{name}.py").read_text("utf-8")


def wall_seconds(cpu_seconds: float) -> float:
    """Limits count processor time, so that a busy machine fails no program. This one ends those that sleep."""
    return 3 * cpu_seconds


def longest_seconds(config: SandboxConfig, runs: int) -> float:
    return START_SECONDS + wall_seconds(_COMPILE_SECONDS + runs * config.seconds)


class Sandbox:
    """One response's programs share it, and its scratch folder."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config

    def __enter__(self) -> Self:
        config = self._config
        python = config.python or ("python3" if config.command else str(Path(sys.executable).resolve()))
        wrapper = config.command or ([] if config.unsafe else _bubblewrap(config, python))
        # A wrapper may need the environment to find its images. Programs never get it.
        environment = None if config.command else {"PATH": "/usr/bin:/bin" if wrapper else os.environ.get("PATH", "")}
        with tempfile.TemporaryFile() as errors:
            try:
                self._process = subprocess.Popen(
                    [*wrapper, python, "-I", "-S", "-c", inside_source("supervisor")],
                    **dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),  # type: ignore[call-overload]
                    stderr=errors,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise GraderError(f"the sandbox did not start: {error}. {_WAYS_OUT}") from None
            if self._reply(START_SECONDS, _MB).endswith(b"ready\n"):
                return self
            self.__exit__()
            errors.seek(0)
            reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "it said nothing"
            raise GraderError(f"the sandbox did not start: {reason}. {_WAYS_OUT}")

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            if not self._reply(1, _MB):
                self._process.wait(1)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process.stdout.close()

    def python(self, source: str, stdin: str = "") -> Outcome:
        return self._run(["python", "main.py"], {"main.py": source}, stdin)

    def compile(self, source: str) -> Outcome:
        command = [self._config.compiler, "-std=c++20", "-O2", "-w", "-DONLINE_JUDGE", "-o", "main", "main.cpp"]
        limits = {"seconds": _COMPILE_SECONDS, "memory": _COMPILE_MB * _MB, "output": _SCRATCH_MB * _MB // 4}
        return self._run(command, {"main.cpp": source}, "", may_fork=True, **limits)

    def compiled(self, stdin: str) -> Outcome:
        return self._run(["./main"], {}, stdin, deep_stack=True)

    def _run(self, command: Sequence[str], sources: Mapping[str, str], stdin: str, **changes: float) -> Outcome:
        config = self._config
        limits = {"seconds": config.seconds, "memory": config.memory_mb * _MB, "output": config.output_mb * _MB}
        limits |= {"may_fork": False, "deep_stack": False, **changes}
        libraries = {} if config.command or config.python else {"PYTHONPATH": sysconfig.get_path("purelib")}
        job = {"command": command, "files": sources, "stdin": stdin, "environment": _ENVIRONMENT | libraries}
        seconds = wall_seconds(limits["seconds"])
        try:
            self._process.stdin.write(json.dumps(job | limits | {"wall_seconds": seconds}).encode() + b"\n")
            self._process.stdin.flush()
            # JSON takes up to six bytes for one.
            reply = json.loads(self._reply(seconds + 5, 7 * int(limits["output"])))
        except (OSError, ValueError):  # The program has stopped or killed its supervisor.
            return Outcome(-signal.SIGKILL, "sandbox", "", "")
        return Outcome(1, "sandbox", "", reply["fault"]) if "fault" in reply else Outcome(**reply)

    def _reply(self, seconds: float, most_bytes: int) -> bytes:
        deadline = time.monotonic() + seconds
        line = bytearray()
        pipe = self._process.stdout
        waiter = select.poll()
        waiter.register(pipe, select.POLLIN)
        while not line.endswith(b"\n") and len(line) < most_bytes:
            if not waiter.poll(1000 * max(0, deadline - time.monotonic())) or not (more := os.read(pipe.fileno(), _MB)):
                break
            line += more
        return bytes(line)


def _bubblewrap(config: SandboxConfig, python: str) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise GraderError(f"there is no sandbox, since bwrap is not installed. {_WAYS_OUT}")
    command = [program, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--dev", "/dev", "--proc", "/proc"]
    command += [*["--size", str(_SCRATCH_MB * _MB)] * _can_bound_scratch(program), "--tmpfs", "/tmp"]
    own = [] if config.python else [python, f"{sys.base_prefix}/lib", sysconfig.get_path("purelib")]
    for path in [*_SYSTEM, *own]:
        command += ["--ro-bind-try", path, path]
    for path in map(str, config.mounts):
        command += ["--ro-bind", path, path]
    return [*command, *(word for path in ("/", "/dev", "/proc") for word in ("--remount-ro", path)), "--chdir", "/tmp"]


@cache
def _can_bound_scratch(program: str) -> bool:
    """Since bubblewrap 0.7."""
    return "--size" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout


@cache
def try_compiler(settings: str) -> None:
    """A broken compiler must not pass for a wrong program. `settings` is the config as JSON, for the cache."""
    with Sandbox(SandboxConfig.model_validate_json(settings)) as sandbox:
        outcome = sandbox.compile("#include <cstdio>\nint main() {}")
        outcome = sandbox.compiled("") if outcome.succeeded else outcome
    if not outcome.succeeded:
        raise GraderError(f"sandbox.compiler does not work in the sandbox: {outcome.errors.strip()[:300] or outcome}")


def try_out(config: SandboxConfig) -> None:
    with Sandbox(config) as sandbox:
        outcome = sandbox.python("print(6 * 7)")
    if outcome.output != "42\n":
        raise GraderError(f"Python does not run in the sandbox: {outcome.errors.strip() or outcome}")
