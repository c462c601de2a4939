"""The checks, with what each needs and how long it may take. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

# On a GPU the machine check comes first, the benchmark last, and all others side by side between them. These three
# deadlines therefore add up to the longest that the whole can take.
MACHINE_SECONDS = 60
SIDE_BY_SIDE_SECONDS = 340
BENCHMARK_SECONDS = 150
CPU_SECONDS = 1800


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """`module:function`, in this package. It takes a `Context`, and raises to fail."""
    gpu_seconds: float = SIDE_BY_SIDE_SECONDS
    """Its deadline on a GPU."""
    runs_alone: bool = False
    needs_gpu: bool = False
    packages: tuple[str, ...] = ()
    gpu_packages: tuple[str, ...] = ()
    """Packages that it needs only on a GPU."""

    def obstacle(self, on_gpu: bool, versions: Mapping[str, str | None]) -> str | None:
        """Why it cannot run here, if it cannot."""
        if self.needs_gpu and not on_gpu:
            return "there is no GPU"
        needed = self.packages + self.gpu_packages if on_gpu else self.packages
        missing = [package for package in needed if not versions[package]]
        return f"not installed: {', '.join(missing)}" if missing else None


MACHINE = Check("machine", "machine:describe", MACHINE_SECONDS, runs_alone=True)
CHECKS = (
    Check("sglang", "learning:sglang", packages=("sglang",), gpu_packages=("sglang-kernel", "torch-memory-saver")),
    Check("gpu_tests", "marked_tests:gpu_tests", needs_gpu=True, packages=("pytest", "hypothesis")),
    Check("learning", "learning:route_replay"),
    Check("resume", "state:resume"),
    Check("partial", "learning:partial_mode"),
    Check("async", "learning:async_mode"),
    Check("offload", "state:trainer_offload"),
    Check("optimizer_offload", "state:optimizer_offload"),
    Check("ray", "learning:ray", packages=("ray",)),
    Check("benchmark", "speed:benchmark", BENCHMARK_SECONDS, runs_alone=True),
)
