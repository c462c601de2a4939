"""Picks a few groups of responses for people to read, and shortens their texts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from more_itertools import always_iterable, map_reduce

from megatron_rl.config.tracking import ReportConfig

type Row = dict[str, Any]
_MAX_CHARACTERS = 4000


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
    """Chooses groups from rows that have a `group`, a `response` and a `reward`. `prompt` gives a row's prompt text."""
    groups = spread(list(map_reduce(rows, lambda row: row["group"]).values()), settings.groups)
    return [shown_group(group, prompt(group[0]), settings.responses) for group in groups]


def shown_group(group: Sequence[Row], prompt: str, most: int) -> Row:
    """One group as `sample-groups.jsonl` holds it, with responses from the whole range of its rewards, best first."""
    shown: Row = {"prompt": _shorten(prompt)}
    shown |= {name: group[0][name] for name in ("place", "benchmark", "data_source", "domain") if group[0].get(name)}
    if answer := group[0].get("answer"):
        shown["answer"] = _shorten("\n".join(map(str, always_iterable(answer))))  # A row may accept several.
    ranked = spread(sorted(group, key=lambda row: row["reward"]), most)[::-1]
    return shown | {"size": len(group), "responses": [_shown_response(row) for row in ranked]}


def _shown_response(row: Row) -> Row:
    shown = {"text": _shorten(row["response"]), "reward": row["reward"], "truncated": bool(row.get("truncated"))}
    shown |= {name: _shorten(row[name]) for name in ("extracted", "reason") if row.get(name)}
    if row.get("outcome") not in (None, row["reward"]):
        shown["outcome"] = row["outcome"]
    if row.get("failed"):
        shown["failed"] = True
    if row.get("parts"):
        shown["parts"] = dict(row["parts"])
    if row.get("advantage") is not None:
        shown["advantage"] = float(np.mean(row["advantage"]))  # Over the tokens, if each has its own.
    return shown
