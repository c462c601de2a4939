"""Logs to TensorBoard. If that fails, training goes on with a warning."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from megatron_rl.config import Config, dump_config
from megatron_rl.tracking.sample_groups import Row

_log = logging.getLogger(__name__)


class TensorBoardLog:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = config.trainer.output_dir / "tensorboard"
        self._writer: Any = None

    @contextmanager
    def running(self, earlier: Sequence[Row]) -> Iterator[Self]:
        """Logs while the context is open. `earlier` holds the metrics that a resumed run has already recorded."""
        if self._config.tensorboard.enabled:
            self._start(earlier)
        try:
            yield self
        finally:
            if self._writer:
                with suppress(OSError):
                    self._writer.close()

    def record(self, metrics: Mapping[str, float | None], groups: Sequence[Row] = ()) -> None:
        if not self._writer:
            return
        with self._disable_on_error():
            step = metrics["step"]
            for name, value in metrics.items():
                if name != "step":
                    self._writer.add_scalar(name, float("nan") if value is None else value, step)
            for number, group in enumerate(groups):
                parts = [f"Prompt\n\n{_as_code_block(group['prompt'])}"]
                parts += [f"Reward {each['reward']:g}\n\n{_as_code_block(each['text'])}" for each in group["responses"]]
                self._writer.add_text(f"samples/{number}", "\n\n".join(parts), step)
            self._writer.flush()

    def _start(self, earlier: Sequence[Row]) -> None:
        is_new = not self._folder.exists()
        with self._disable_on_error():
            from torch.utils.tensorboard import SummaryWriter

            # With purge_step, TensorBoard drops what an earlier attempt logged beyond its checkpoint.
            first_step = earlier[-1]["step"] + 1 if earlier and not is_new else 0
            self._writer = SummaryWriter(self._folder, purge_step=None if is_new else first_step)
            self._writer.add_text("config", _as_code_block(dump_config(self._config)), first_step)
            _log.info("TensorBoard: tensorboard --logdir %s", self._folder)
        if is_new:  # TensorBoard may have been turned on in the middle of a run.
            for metrics in earlier:
                self.record(metrics)

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            _log.warning("TensorBoard failed, and training goes on without it: %s", error)


def _as_code_block(text: str) -> str:
    """Indents a text, so that TensorBoard's Markdown shows it verbatim. Unlike a fence, no text can end the block."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|[\r\n]", text.encode(errors="replace").decode()))
