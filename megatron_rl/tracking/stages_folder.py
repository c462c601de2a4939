"""The run folder of a config with stages. Its metrics and its model are copies of those in `stages/`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.config.stages import Planned, plan_stages
from megatron_rl.tracking.records import Listener, Records
from megatron_rl.tracking.run_folder import CHOOSE_ANOTHER, RunFolder
from megatron_rl.utils.errors import ConfigError
from moe.durable import replacing
from moe.writer import copy_model


class StagesFolder(RunFolder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._stages = {stage.name: Records(own.trainer.output_dir) for stage, own in plan_stages(config)}

    def require_own(self, stages: Sequence[Planned]) -> None:
        earlier = self.earlier_config()
        is_used = self.records.last_step() or self.checkpoints.steps() or self.final_model.exists()
        if earlier and not earlier.stages and is_used:
            raise ConfigError(f"{self.path} already holds a run, which has no stages. {CHOOSE_ANOTHER}")
        planned = {each.config.trainer.output_dir for each in stages}
        for other in sorted(path for path in self.path.glob("stages/[0-9]*-*") if path not in planned):
            raise ConfigError(f"{other} is the work of a stage that this config lacks. {CHOOSE_ANOTHER}")

    def begin(self) -> None:
        self.supersede(self.final_model)
        self.write_config()
        self._gather_metrics()

    def finish(self, model: Path) -> None:
        self._gather_metrics()
        copy_model(model, self.final_model)

    def echo_of(self, name: str, listener: Listener) -> Listener:
        """Takes each row that this stage has just recorded, and passes it on with the pipeline's step."""
        offset = None

        def echo(metrics: Mapping[str, float]) -> None:
            nonlocal offset
            if offset is None:  # A resumed stage has cut its rows back by now.
                with suppress(OSError):
                    offset = self._gather_metrics()[name]
            else:
                self.records.add("metrics", _in_run(metrics, name, offset))
            if offset is not None and (metrics["step"] or not offset):
                listener(_in_run(metrics, name, offset))

        return echo

    def _gather_metrics(self) -> dict[str, int]:
        """Returns the steps before each stage. A later stage's step 0 is the end of the one before, and is left out."""
        offsets = {}
        steps = 0
        with replacing(self.records.paths["metrics"]) as file:
            for name, records in self._stages.items():
                offsets[name] = steps
                rows = [row for row in records.rows("metrics") if row["step"] or not file.tell()]
                file.writelines(json.dumps(_in_run(row, name, steps)).encode() + b"\n" for row in rows)
                steps += rows[-1]["step"] if rows else 0
        self.records = Records(self.path)  # Rows that waited for room on the disk are among those just written.
        return offsets


def _in_run(row: Mapping[str, float], stage: str, offset: int) -> dict[str, object]:
    return {**row, "step": offset + row["step"], "stage": stage, "stage_step": row["step"]}
