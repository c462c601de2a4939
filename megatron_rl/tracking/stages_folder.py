"""The run folder of a config with stages."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.config.stages import PlannedStage, plan_stages
from megatron_rl.tracking.records import Listener, Records
from megatron_rl.tracking.run_folder import CHOOSE_ANOTHER, RunFolder
from megatron_rl.utils.errors import ConfigError
from moe.durable import replacing
from moe.writer import copy_model


class StagesFolder(RunFolder):
    """Holds each stage's own run folder in `stages/`, and copies of their metrics and of the last one's model."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._stage_records = {
            stage.name: Records(stage_config.trainer.output_dir) for stage, stage_config in plan_stages(config)
        }

    def require_same_stages(self, stages: Sequence[PlannedStage]) -> None:
        """Raises if the folder holds a run without stages, or the work of a stage that is not among `stages`."""
        earlier = self.earlier_config()
        if earlier and not earlier.stages and self.has_begun():
            raise ConfigError(f"{self.path} already holds a run, which has no stages. {CHOOSE_ANOTHER}")
        planned = {each.config.trainer.output_dir for each in stages}
        if unplanned := set(self.path.glob("stages/[0-9]*-*")) - planned:
            raise ConfigError(f"{min(unplanned)} is the work of a stage that this config lacks. {CHOOSE_ANOTHER}")

    def begin(self) -> None:
        self.supersede(self.final_model)
        self.write_config()
        self._rebuild_metrics()

    def finish(self, model: Path) -> None:
        self._rebuild_metrics()
        copy_model(model, self.final_model)

    def stage_listener(self, name: str, listener: Listener) -> Listener:
        """A listener for one stage.

        It renumbers the stage's metrics with the whole run's steps, records them here and passes them to `listener`.
        """
        offset = None

        def forward(metrics: Mapping[str, float]) -> None:
            nonlocal offset
            if offset is None:  # By its first row, a resumed stage has cut its records back to its checkpoint.
                with suppress(OSError):
                    offset = self._rebuild_metrics()[name]
            else:
                self.records.add("metrics", _as_run_row(metrics, name, offset))
            # A later stage's step 0 repeats the last step of the stage before it.
            if offset is not None and (metrics["step"] > 0 or offset == 0):
                listener(_as_run_row(metrics, name, offset))

        return forward

    def _rebuild_metrics(self) -> dict[str, int]:
        """Rewrites the run's metrics from those of its stages, and returns the number of steps before each stage.

        Step 0 is kept only as the file's first row, since a later stage's step 0 is the end of the stage before it.
        """
        offsets = {}
        steps = 0
        with replacing(self.records.paths["metrics"]) as file:
            for name, records in self._stage_records.items():
                offsets[name] = steps
                rows = [row for row in records.rows("metrics") if row["step"] or not file.tell()]
                file.writelines(json.dumps(_as_run_row(row, name, steps)).encode() + b"\n" for row in rows)
                steps += rows[-1]["step"] if rows else 0
        self.records = Records(self.path)  # Drops the rows that were waiting for disk space: they were just written.
        return offsets


def _as_run_row(row: Mapping[str, float], stage: str, offset: int) -> dict[str, object]:
    """Numbers a stage's row with the whole run's step, and keeps the stage's own as `stage_step`."""
    return {**row, "step": offset + row["step"], "stage": stage, "stage_step": row["step"]}
