"""The few groups of responses that a run keeps for people to read."""

from collections.abc import Callable, Sequence
from typing import Any

from megatron_rl.config.tracking import ReportConfig

type Row = dict[str, Any]
_MOST_CHARACTERS = 4000


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[-1 - round(n * (len(items) - 1) / max(1, most - 1))] for n in reversed(range(most))]


def shortened(text: str) -> str:
    """Its start and its end, where the answer is."""
    half = _MOST_CHARACTERS // 2
    cut = len(text) - _MOST_CHARACTERS
    return f"{text[:half]}\n[... {cut:,} characters left out ...]\n{text[-half:]}" if cut > 0 else text


def shown_groups(rows: Sequence[Row], settings: ReportConfig, prompt: Callable[[Row], str]) -> list[Row]:
    """Each row has a `group`, a `response` and a `reward`. A group's best responses come first."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    shown = []
    for group in spread(list(groups.values()), settings.groups):
        ranked = spread(sorted(group, key=lambda row: row["reward"]), settings.responses)[::-1]
        responses = [
            {"text": shortened(row["response"]), "reward": row["reward"], "truncated": bool(row.get("truncated"))}
            for row in ranked
        ]
        shown.append({"prompt": shortened(prompt(group[0])), "size": len(group), "responses": responses})
    return shown
