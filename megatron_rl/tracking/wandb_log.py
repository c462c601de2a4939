"""Weights & Biases. All its calls run in one background thread, so that no failure or hang of it stops training."""

import logging
import os
import queue
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from megatron_rl.config import Config
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.utils.extras import install_command
from rollout.types import Sample

_log = logging.getLogger(__name__)
_COLUMNS = ["step", "group", "prompt", "response", "reward"]
_FINISH_SECONDS = 120


class WandbLog:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._on = config.wandb.is_on
        self._tokenizer: Tokenizer | None = None
        self._steps: queue.SimpleQueue[tuple[dict[str, Any], list[list[Any]]] | None] = queue.SimpleQueue()
        self._exit_code = 1

    @contextmanager
    def running(self, tokenizer: Tokenizer | None, earlier: Sequence[dict[str, Any]]) -> Iterator[Self]:
        """`tokenizer` turns the sample table's prompts into text. `earlier` has a resumed run's metrics so far."""
        self._earlier = earlier
        self._tokenizer = tokenizer
        thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        if self._on:
            thread.start()
        try:
            yield self
            self._exit_code = 0
        finally:
            if thread.is_alive():
                self._steps.put(None)
                thread.join(_FINISH_SECONDS)
            if thread.is_alive():
                _log.warning("Weights & Biases did not finish in time. `wandb sync` can upload the rest.")

    def record(self, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        if self._on:
            step = int(metrics["step"])
            settings = self._config.wandb
            due = settings.samples and (step == 1 or step % settings.samples_every == 0)
            # Evenly spaced, since neighbours share a prompt.
            shown = samples[:: max(1, len(samples) // settings.samples)][: settings.samples] if due else []
            self._steps.put((dict(metrics), [self._row(step, sample) for sample in shown]))

    def _row(self, step: int, sample: Sample) -> list[Any]:
        prompt = self._tokenizer.decode(sample.prompt_ids) if self._tokenizer else ""
        return [step, sample.group, prompt, sample.text or "", sample.reward]

    def _work(self) -> None:
        try:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            run = self._start_run(wandb)
            # A killed run may have recorded steps that never reached the server.
            for metrics in self._earlier if run.settings.mode == "online" else []:
                if metrics["step"] >= run.step:
                    run.log(metrics, step=metrics["step"], commit=True)
            for metrics, rows in iter(self._steps.get, None):
                table = {"samples": wandb.Table(columns=list(_COLUMNS), data=rows)} if rows else {}
                run.log(metrics | table, step=int(metrics["step"]), commit=True)
            run.finish(self._exit_code)
        except Exception as error:
            self._on = False
            hint = f". Install it with: {install_command('wandb')}" * isinstance(error, ImportError)
            _log.warning("Weights & Biases failed, and training goes on without it: %s%s", error, hint)

    def _run_id(self) -> str:
        """Kept in the run folder, so that every attempt logs to one run."""
        path = self._config.trainer.output_dir / "wandb-id"
        if not (path.exists() and path.read_text().strip()):
            path.write_text(uuid.uuid4().hex[:12])
        return path.read_text().strip()

    def _start_run(self, wandb: Any) -> Any:
        settings = self._config.wandb
        folder = self._config.trainer.output_dir
        options = {"project": settings.project, "entity": settings.entity, "name": settings.name or folder.name}
        options = {key: value for key, value in options.items() if f"WANDB_{key.upper()}" not in os.environ}
        quiet = wandb.Settings(console="off", silent=True)
        shared = {"config": self._config.model_dump(mode="json"), "dir": folder, "settings": quiet, **options}
        shared["id"] = os.environ.get("WANDB_RUN_ID") or self._run_id()
        if folder.match("stages/[0-9]*-*"):  # Each stage counts its steps from 0, so each needs a run of its own.
            if os.environ.get("WANDB_RUN_ID"):
                shared["id"] += f"-{folder.name}"
            if name := os.environ.get("WANDB_NAME"):
                shared["name"] = f"{name}/{folder.name.partition('-')[2]}"
        if not settings.offline:
            try:
                # Left to itself, wandb asks for a key at the terminal.
                if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                    raise wandb.Error("there is no API key. Run `wandb login`, or set WANDB_API_KEY")
                run = wandb.init(resume="allow", allow_val_change=True, **shared)
                _log.info("Weights & Biases: %s", run.url if run.settings.mode == "online" else run.settings.mode)
                return run
            except wandb.Error as error:
                _log.warning("Weights & Biases is logging offline, for `wandb sync` to upload, since %s", error)
        return wandb.init(mode="offline", **shared)
