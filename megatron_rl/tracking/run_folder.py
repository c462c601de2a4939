"""A run's folder. Earlier work in it is never overwritten, and two runs cannot share it."""

import fcntl
import logging
import shutil
from itertools import count
from pathlib import Path
from typing import Self

from megatron_rl.checkpoints.store import Store
from megatron_rl.config import Config, dump_config, load_config
from megatron_rl.tracking.records import NAMES, Records
from megatron_rl.utils.errors import ConfigError
from moe.durable import replacing
from moe.errors import InputError

_log = logging.getLogger(__name__)
CHOOSE_ANOTHER = "Choose another folder with trainer.output_dir=..."


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = config.trainer.output_dir
        self.final_model = self.path / "hf"
        self.upcycled_model = self.path / "upcycled"
        self.logs = self.path / "logs"
        self.weight_sync = self.path / "weight-sync"
        self.evaluations = self.path / "eval"
        self.traces = self.path / "profiles"
        self.checkpoints = Store(self.path / "checkpoints")
        self.records = Records(self.path)
        self._config = self.path / "config.yaml"
        self._config_text = dump_config(config)
        self._rollouts = self.path / "rollouts"
        self._lock_path = self.path / ".lock"

    def earlier_config(self) -> Config | None:
        """That of the run that last used the folder. Files that no run wrote are refused."""
        own = [self._config, *self.records.paths.values(), self._rollouts, self.final_model, self.upcycled_model]
        if not any(path.exists() for path in own):
            return None
        try:
            if self._lock_path.exists() or self.checkpoints.steps():
                return load_config(self._config)
            reason = "no run of megatron-rl wrote them"
        except InputError as error:
            reason = str(error)
        raise ConfigError(f"{self.path} holds files that will not be overwritten: {reason}. {CHOOSE_ANOTHER}")

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock_path.open("w")
        except OSError as error:
            raise ConfigError(f"cannot write to {self.path}: {error.strerror}. {CHOOSE_ANOTHER}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ConfigError(f"another run is using {self.path}. {CHOOSE_ANOTHER}") from None
        except OSError:
            _log.warning("The file system of %s has no locks, so a second run there would go unnoticed.", self.path)
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def begin_after(self, step: int, reported: bool) -> None:
        """Make the folder that of this config at this step. What came later moves to `superseded/`."""
        done = self.records.last_step()
        archive = self._new_archive()
        if self.final_model.exists():  # First, since a folder that has one counts as finished.
            kept = self.path / f"hf-step-{done}"
            self._move(self.final_model, archive / "hf" if kept.exists() else kept)
        self.write_config()
        self.records.cut_back(dict.fromkeys(NAMES, step) | {"metrics": step - (not reported)}, archive)
        self.records.paths["metrics"].touch()
        for path in self._rollouts.glob("step_*.jsonl"):
            if (number := path.stem.removeprefix("step_")).isdecimal() and int(number) > step:
                self._move(path, archive / "rollouts" / path.name)
        self.checkpoints.tidy()
        for leftover in [*self.path.glob(".hf.*"), *self.path.glob(".upcycled.*"), self.weight_sync]:
            shutil.rmtree(leftover, ignore_errors=True)
        if done > step:
            start = f"its checkpoint of step {step}" if step else "the start, since it has no later checkpoint"
            _log.warning(
                "This run had made %d steps, and goes on from %s. Later records are in %s", done, start, archive
            )

    def write_config(self) -> None:
        with replacing(self._config) as file:
            file.write(self._config_text.encode())

    def supersede(self, path: Path) -> None:
        if path.exists():
            self._move(path, self._new_archive() / path.name)

    def clear_upcycled_model(self) -> None:
        shutil.rmtree(self.upcycled_model, ignore_errors=True)

    def rollout_file(self, step: int) -> Path:
        return self._rollouts / f"step_{step:06}.jsonl"

    def _new_archive(self) -> Path:
        return next(path for number in count(1) if not (path := self.path / f"superseded/{number}").exists())

    def _move(self, path: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
