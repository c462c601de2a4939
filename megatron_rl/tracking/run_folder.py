"""A run's folder. Earlier work in it is never overwritten, and two runs cannot share it."""

import fcntl
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from megatron_rl.config import Config, dump_config
from megatron_rl.errors import ConfigError
from megatron_rl.tracking.routers import LayerFigures

_CHOOSE_ANOTHER = "Choose another folder with trainer.output_dir=..."
_ROUTER_DIGITS = 6


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = config.trainer.output_dir
        self.final_model, self.upcycled_model = self.path / "hf", self.path / "upcycled"
        self.logs, self.weight_sync = self.path / "logs", self.path / "weight-sync"
        self._config, self._config_text = self.path / "config.yaml", dump_config(config)
        self._metrics, self._rollouts = self.path / "metrics.jsonl", self.path / "rollouts"
        self._routers = self.path / "routers.jsonl"
        self._lock_path = self.path / ".lock"

    def is_finished(self) -> bool:
        """Whether this very config has already run to its end here."""
        return (
            self.final_model.is_dir()
            and self._config.is_file()
            and self._config.read_text("utf-8") == self._config_text
        )

    def require_unused(self) -> None:
        """A folder whose run stopped before its first update holds no work, and may be used again."""
        work = [self.final_model, self._rollouts] if self._lock_path.exists() else self._own_paths()
        trained = self._metrics.is_file() and "train/tokens" in self._metrics.read_text("utf-8")
        if trained or any(path.exists() for path in work):
            raise ConfigError(f"{self.path} already holds a run, which will not be overwritten. {_CHOOSE_ANOTHER}")

    def __enter__(self) -> Self:
        self.require_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock_path.open("w")
        except OSError as error:
            raise ConfigError(f"cannot write to {self.path}: {error.strerror}. {_CHOOSE_ANOTHER}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ConfigError(f"another run is using {self.path}. {_CHOOSE_ANOTHER}") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        self._config.write_text(self._config_text, "utf-8")
        self._metrics.write_text("", "utf-8")
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def clear_upcycled_model(self) -> None:
        shutil.rmtree(self.upcycled_model, ignore_errors=True)

    def rollout_file(self, step: int) -> Path:
        return self._rollouts / f"step_{step:06}.jsonl"

    def rescued_model(self, step: int) -> Path:
        return self.path / f"hf-step-{step}"

    def record(self, metrics: Mapping[str, float], routers: LayerFigures) -> None:
        if routers:
            layers = {name: _plain(values.round(_ROUTER_DIGITS).tolist()) for name, values in routers.items()}
            _append(self._routers, {"step": metrics["step"], **layers})
        _append(self._metrics, {name: _plain(value) for name, value in metrics.items()})

    def _own_paths(self) -> list[Path]:
        return [self._config, self._metrics, self._routers, self._rollouts, self.final_model, self.upcycled_model]


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    return [*map(_plain, value)] if isinstance(value, list) else value if math.isfinite(value) else None


def _append(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")
