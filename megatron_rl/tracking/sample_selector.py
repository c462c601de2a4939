"""Decides which of a step's responses the report, TensorBoard and Weights & Biases show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.algorithms.advantages import Advantage
from megatron_rl.config import Config
from megatron_rl.data.problems import Problem
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.tracking.sample_groups import Row, shown_groups, spread
from rollout.types import Ids, Sample

TABLE_COLUMNS = ["step", "group", "prompt", "response", "reward"]


@dataclass
class SampleSelector:
    """Chooses among a training step's samples, for `report.*` and for `wandb.samples`."""

    config: Config
    tokenizer: Tokenizer | None

    def groups(
        self, step: int, samples: Sequence[Sample], advantages: Sequence[Advantage], problems: Mapping[int, Problem]
    ) -> list[Row]:
        """The groups for the report and TensorBoard. They show the run's last step too."""
        config = self.config
        if config.is_supervised or not (_is_due(step, config.report.every) or step == config.trainer.steps):
            return []
        rows = []
        for sample, advantage in zip(samples, advantages, strict=True):
            if sample.text is not None:
                rows.append(vars(sample) | {"response": sample.text, "advantage": advantage})
                if problem := problems.get(sample.group):
                    rows[-1] |= {"place": problem.place, "answer": problem.answer}
        return shown_groups(rows, config.report, self._templated_prompt)

    def table(self, step: int, samples: Sequence[Sample]) -> list[list[Any]]:
        """The rows of the Weights & Biases table, with TABLE_COLUMNS."""
        settings = self.config.wandb
        if not _is_due(step, settings.samples_every):
            return []
        # The first sample of each equal part of the step, since neighbours have the same prompt.
        chosen = [samples[start] for start in spread(range(len(samples) + 1), settings.samples + 1)[:-1]]
        return [[step, each.group, self._decode(each.prompt_ids), each.text or "", each.reward] for each in chosen]

    def _templated_prompt(self, row: Row) -> str:
        """With its control tokens, since a wrong template is one reason why a run does not learn."""
        return self.tokenizer.decode_all(row["prompt_ids"]) if self.tokenizer else ""

    def _decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else ""


def _is_due(step: int, every: int) -> bool:
    return step == 1 or step % every == 0
