"""Training from a script. As in the commands, torch is imported only once the config has passed."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_rl.config import Config, config_tree, loading
from megatron_rl.config.text import Tree, parse_overrides
from megatron_rl.tracking.records import Records, require_run
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import ConfigError, Stopped, TrainingError
from megatron_rl.utils.script_code import reference_to
from moe.errors import EngineError

type Location = str | os.PathLike[str]
type Settings = Mapping[str, Any]
"""Keys are dotted or nested. A key that takes your own code also takes the function or the class itself."""

_RUNNING = threading.Lock()


class Run:
    """A run folder, finished or not. Each property reads it anew."""

    def __init__(self, folder: Location) -> None:
        self.folder = require_run(Path(folder))

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def config(self) -> Config:
        return loading.load_config(self.folder / "config.yaml", {"trainer.output_dir": str(self.folder)})

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row a step."""
        return Records(self.folder).rows("metrics")

    @property
    def model(self) -> Path | None:
        """The final model's Hugging Face folder, once the run has finished."""
        return path if (path := self.folder / "hf").is_dir() else None


def load_config(source: Location | Config | Settings, overrides: Settings | None = None) -> Config:
    """`source` is a YAML file, a shipped config's name, a config or its keys. Raises InputError on a mistake."""
    if isinstance(source, Config | Mapping):
        return loading.load_config(None, _changes(overrides), _tree(source), name="run")
    return loading.load_config(source, _changes(overrides))


def train(
    config: Location | Config | Settings,
    overrides: Settings | None = None,
    *,
    on_step: Callable[[Mapping[str, Any]], object] | None = None,
) -> Run:
    """Train, or resume. `on_step` gets each new row of metrics; if it raises, the run saves and stops."""
    resolved = load_config(config, overrides)
    if resolved.trainer.val_only:
        raise ConfigError("trainer.val_only trains nothing. Call evaluate instead")
    _run(resolved, lambda metrics: on_step and on_step(dict(metrics)))
    return Run(resolved.trainer.output_dir)


def evaluate(source: Location | Config | Settings, overrides: Settings | None = None) -> dict[str, float]:
    """The `eval/...` metrics of a run, a checkpoint, a model's folder or a config, on `data.eval`."""
    if isinstance(source, Config | Mapping):
        resolved = loading.load_config(None, _changes(overrides), _tree(source), {"trainer": {"val_only": True}}, "run")
    else:
        resolved = loading.load_for_evaluation(os.fspath(source), _changes(overrides))
    metrics: dict[str, float] = {}
    _run(resolved, metrics.update)
    return metrics


def write_report(runs: Location | Iterable[Location], output: Location) -> Path:
    """One self-contained HTML page of these runs, overlaid."""
    from megatron_rl.tools.report.page import write_page

    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    return write_page([*map(Path, folders)], os.fspath(output))


def _run(config: Config, listener: Callable[[Mapping[str, float]], object]) -> None:
    if plugins.is_importing():  # A script that holds its own reward would train again in each process that loads it.
        raise ConfigError('it starts a run. Put that call under `if __name__ == "__main__":`')
    from megatron_rl.trainer import job as training

    if not _RUNNING.acquire(blocking=False):
        raise ConfigError("this process is already in a run. Start another process, or use trainer.eval_every")
    try:
        plugins.forget()
        training.train(config, listener)
    except EngineError as error:
        raise TrainingError(str(error)) from error
    except Stopped as stop:
        raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None
    finally:
        _RUNNING.release()


def _tree(source: Config | Settings) -> Tree:
    return config_tree(source) if isinstance(source, Config) else loading.with_base(parse_overrides(_plain(source)))


def _changes(overrides: Settings | None) -> Settings:
    if not isinstance(overrides, Mapping | None):
        raise ConfigError('overrides should be a mapping, such as {"optimizer.lr": 1e-6}')
    return dict(_plain(overrides or {}))


def _plain(value: Any) -> Any:
    """As a YAML file's values arrive: scalars are text, and take their key's type later."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else reference_to(value) if callable(value) else str(value)
