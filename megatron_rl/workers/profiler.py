"""PyTorch's profiler, on one rank."""

from pathlib import Path

import torch


class Profiler:
    def __init__(self) -> None:
        self._running: torch.profiler.profile | None = None

    def start(self, is_wanted: bool) -> None:
        if is_wanted:
            self._running = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._running.start()

    def stop(self, path: Path) -> str | None:
        """Write the trace, and return a message that says where it went."""
        running = self._running
        self._running = None
        if not running:
            return None
        running.stop()
        try:
            path.parent.mkdir(exist_ok=True)
            running.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            return f"The profiler's trace could not be saved to {path}: {error}"
        return f"Saved the profiler's trace to {path}"
