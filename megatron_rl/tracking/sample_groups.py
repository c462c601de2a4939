"""Chooses the few responses that the report, TensorBoard and Weights & Biases show."""

from collections.abc import Callable, Sequence
from typing import Any

from megatron_rl.config import Config
from megatron_rl.config.tracking import ReportConfig
from megatron_rl.data.tokenizer import Tokenizer
from rollout.types import Ids, Sample

type Row = dict[str, Any]
TABLE_COLUMNS = ["step", "group", "prompt", "response", "reward"]
_MAX_CHARACTERS = 4000


class SampleSelector:
    """Chooses among a training step's samples, for `report.*` and for `wandb.samples`."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None) -> None:
        self._config = config
        self._tokenizer = tokenizer

    def groups(self, step: int, samples: Sequence[Sample]) -> list[Row]:
        """The groups for the report and TensorBoard. They show the run's last step too."""
        config = self._config
        if config.is_supervised or not (_is_due(step, config.report.every) or step == config.trainer.steps):
            return []
        rows = [vars(sample) | {"response": sample.text} for sample in samples if sample.text is not None]
        return shown_groups(rows, config.report, lambda row: self._decode(row["prompt_ids"]))

    def table(self, step: int, samples: Sequence[Sample]) -> list[list[Any]]:
        """The rows of the Weights & Biases table, with TABLE_COLUMNS."""
        settings = self._config.wandb
        if not _is_due(step, settings.samples_every):
            return []
        # The first sample of each equal part of the step, since neighbours have the same prompt.
        chosen = [samples[start] for start in spread(range(len(samples) + 1), settings.samples + 1)[:-1]]
        return [[step, each.group, self._decode(each.prompt_ids), each.text or "", each.reward] for each in chosen]

    def _decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(ids) if self._tokenizer else ""


def _is_due(step: int, every: int) -> bool:
    return step == 1 or step % every == 0


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """Returns at most `most` evenly spaced items, in order. The last item is always among them."""
    if len(items) <= most:
        return list(items)
    return [items[-1 - round(n * (len(items) - 1) / max(1, most - 1))] for n in reversed(range(most))]


def _shorten(text: str) -> str:
    """Cuts the middle out of a long text. The end is kept because it holds the answer."""
    half = _MAX_CHARACTERS // 2
    cut = len(text) - _MAX_CHARACTERS
    return f"{text[:half]}\n[... {cut:,} characters left out ...]\n{text[-half:]}" if cut > 0 else text


def shown_groups(rows: Sequence[Row], settings: ReportConfig, prompt: Callable[[Row], str]) -> list[Row]:
    """Chooses groups from rows that have a `group`, a `response` and a `reward`.

    Of each group it keeps responses from the whole range of rewards, best first. `prompt` gives a row's prompt text.
    """
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    shown = []
    for group in spread(list(groups.values()), settings.groups):
        ranked = spread(sorted(group, key=lambda row: row["reward"]), settings.responses)[::-1]
        responses = [
            {"text": _shorten(row["response"]), "reward": row["reward"], "truncated": bool(row.get("truncated"))}
            for row in ranked
        ]
        shown.append({"prompt": _shorten(prompt(group[0])), "size": len(group), "responses": responses})
    return shown
