"""TensorBoard. Its failure is a warning, and training goes on."""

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
        """`earlier` has a resumed run's metrics so far."""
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
        with self._going_on():
            step = metrics["step"]
            for name, value in metrics.items():
                if name != "step":
                    self._writer.add_scalar(name, float("nan") if value is None else value, step)
            for number, group in enumerate(groups):
                parts = [f"Prompt\n\n{_verbatim(group['prompt'])}"]
                parts += [f"Reward {each['reward']:g}\n\n{_verbatim(each['text'])}" for each in group["responses"]]
                self._writer.add_text(f"samples/{number}", "\n\n".join(parts), step)
            self._writer.flush()

    def _start(self, earlier: Sequence[Row]) -> None:
        is_new = not self._folder.exists()
        with self._going_on():
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard then drops what an earlier attempt logged beyond its checkpoint.
            first_step = earlier[-1]["step"] + 1 if earlier else 0
            self._writer = SummaryWriter(self._folder, purge_step=None if is_new else first_step)
            self._writer.add_text("config", _verbatim(dump_config(self._config)), 0 if is_new else first_step)
            _log.info("TensorBoard: tensorboard --logdir %s", self._folder)
        for metrics in earlier if is_new else []:
            self.record(metrics)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            _log.warning("TensorBoard failed, and training goes on without it: %s", error)


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown. Indented lines are code, and nothing in them can end that."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|[\r\n]", text.encode(errors="replace").decode()))
