"""Logs to Weights & Biases from a background thread, so that a failure or a hang there cannot stop training."""

import logging
import os
import queue
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.config import Config
from megatron_rl.tracking.sample_selector import TABLE_COLUMNS, SampleSelector
from megatron_rl.utils.extras import install_command
from rollout.types import Sample

_log = logging.getLogger(__name__)
_FINISH_SECONDS = 120


class WandbLog:
    def __init__(self, config: Config, selector: SampleSelector) -> None:
        self._config = config
        self._selector = selector
        self._enabled = config.wandb.is_on
        # Each step's metrics and table rows, and then None.
        self._queue: queue.SimpleQueue[tuple[dict[str, Any], list[list[Any]]] | None] = queue.SimpleQueue()
        self._exit_code = 1

    @contextmanager
    def running(self, earlier: Sequence[dict[str, Any]]) -> Iterator[None]:
        """Logs while the context is open. `earlier` holds the metrics that a resumed run has already recorded."""
        thread = threading.Thread(target=self._log_until_closed, args=[earlier], name="wandb", daemon=True)
        if self._enabled:
            thread.start()
        try:
            yield
            self._exit_code = 0
        finally:
            if thread.is_alive():
                self._queue.put(None)
                thread.join(_FINISH_SECONDS)
            if thread.is_alive():
                _log.warning("Weights & Biases did not finish in time. `wandb sync` can upload the rest.")

    def record(self, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if self._enabled:
            self._queue.put((dict(metrics), self._selector.table(int(metrics["step"]), samples)))

    def _log_until_closed(self, earlier: Sequence[dict[str, Any]]) -> None:
        try:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            run = self._start_run(wandb)
            # A killed run may have recorded steps that never reached the server.
            for metrics in earlier:
                if run.settings.mode == "online" and metrics["step"] >= run.step:
                    run.log(metrics, step=metrics["step"], commit=True)
            for metrics, rows in iter(self._queue.get, None):
                if rows:
                    metrics["samples"] = wandb.Table(columns=list(TABLE_COLUMNS), data=rows)
                run.log(metrics, step=int(metrics["step"]), commit=True)
            run.finish(self._exit_code)
        except Exception as error:
            self._enabled = False
            hint = f". Install it with: {install_command('wandb')}" if isinstance(error, ImportError) else ""
            _log.warning("Weights & Biases failed, and training goes on without it: %s%s", error, hint)

    def _run_id(self) -> str:
        """The id of the W&B run. It is stored in the run folder, so that a resumed run logs to the same one."""
        path = self._config.trainer.output_dir / "wandb-id"
        if not (path.exists() and path.read_text().strip()):
            path.write_text(uuid.uuid4().hex[:12])
        return path.read_text().strip()

    def _start_run(self, wandb: Any) -> Any:
        """Starts or resumes the W&B run, and falls back to offline logging if that fails."""
        settings = self._config.wandb
        folder = self._config.trainer.output_dir
        names = {"project": settings.project, "entity": settings.entity, "name": settings.name or folder.name}
        options: dict[str, Any] = {
            # W&B's own environment variables win over the config.
            **{key: value for key, value in names.items() if f"WANDB_{key.upper()}" not in os.environ},
            "id": os.environ.get("WANDB_RUN_ID") or self._run_id(),
            "config": self._config.model_dump(mode="json"),
            "dir": folder,
            "settings": wandb.Settings(console="off", silent=True),
        }
        if folder.match("stages/[0-9]*-*"):  # Each stage counts its steps from 0, so each needs a run of its own.
            if os.environ.get("WANDB_RUN_ID"):
                options["id"] += f"-{folder.name}"
            if name := os.environ.get("WANDB_NAME"):
                options["name"] = f"{name}/{folder.name.partition('-')[2]}"
        if not settings.offline:
            try:
                # Without this check, wandb would ask for a key at the terminal.
                if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                    raise wandb.Error("there is no API key. Run `wandb login`, or set WANDB_API_KEY")
                run = wandb.init(resume="allow", allow_val_change=True, **options)
                _log.info("Weights & Biases: %s", run.url if run.settings.mode == "online" else run.settings.mode)
                return run
            except wandb.Error as error:
                _log.warning("Weights & Biases is logging offline, for `wandb sync` to upload, since %s", error)
        return wandb.init(mode="offline", **options)
