"""Passes rows through a filter, into one file of those kept and one of those removed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_rl.config.data import DataConfig, DataSource
from megatron_rl.data.demonstrations import demonstration
from megatron_rl.data.fields import FieldError, Fields
from megatron_rl.data.problems import BadRow, Problem, ProblemReader
from megatron_rl.data.sources import read_source
from megatron_rl.tools.curation.output import json_line, require_new, writing_rows
from megatron_rl.utils.errors import DataError
from moe.durable import replacing


class FilterResult(NamedTuple):
    reason: str
    """One of a few, for the summary."""
    detail: str = ""
    keep: bool = False


type Filter = Callable[[Iterator[Problem]], Iterable[tuple[Problem, FilterResult | None]]]
"""Gives each problem back in order. Without a verdict, it is kept."""


@dataclass
class Tally:
    kept: int = 0
    removed: Counter[str] = field(default_factory=Counter)
    kept_unchecked: Counter[str] = field(default_factory=Counter)


def report_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.removed")  # Not .jsonl, or a folder of data would take it for more.


def require_free(output: Path) -> None:
    require_new(output)
    if report_path(output).exists() and not report_path(output).is_file():
        raise DataError(f"{report_path(output)} is in the way. Choose another --output")


def sift(rows: Iterable[Problem | BadRow], judge: Filter, output: Path, skip_bad_rows: bool) -> Tally:
    """`output` appears last, and only when all rows are through."""
    tally = Tally()
    require_free(output)
    with writing_rows(output) as keep, replacing(report_path(output)) as report:

        def remove(place: str, verdict: FilterResult, row: object) -> None:
            tally.removed[verdict.reason] += 1
            line = {"place": place, "reason": verdict.reason, "detail": verdict.detail, "row": row}
            report.write(json_line(line, repr))

        def usable() -> Iterator[Problem]:
            for row in rows:
                if isinstance(row, Problem):
                    yield row
                elif skip_bad_rows:
                    remove(row.place, FilterResult("bad row", row.fault), row.row)
                else:
                    raise DataError(f"{row.message}\ndata.skip_bad_rows=true removes such rows")

        for problem, verdict in judge(usable()):
            if verdict and not verdict.keep:
                remove(problem.place, verdict, problem.row)
                continue
            keep(problem.place, problem.row)
            tally.kept += 1
            tally.kept_unchecked.update([verdict.reason] if verdict else [])
    return tally


def each(judge: Callable[[Problem], FilterResult | None]) -> Filter:
    return lambda problems: ((problem, judge(problem)) for problem in problems)


def read_any(sources: Sequence[DataSource], config: DataConfig, supervised: bool = False) -> Iterator[Problem | BadRow]:
    """RL problems and SFT chats alike, without the instructions that a config would add to each."""
    config = config.model_copy(update={"instruction": None, "system_prompt": None})
    for source in (each.model_copy(update={"instruction": None}) for each in sources):
        for name, rows in read_source(source):
            reader = ProblemReader(source, config, name, need_prompts=True)
            as_chat = partial(demonstration, source=source, config=config, file_name=name)
            yield from (_understood(place, Fields(row), reader, as_chat, supervised) for place, row in rows)


def _understood(
    place: str, fields: Fields, reader: ProblemReader, as_chat: Callable[[str, Fields], Problem], supervised: bool
) -> Problem | BadRow:
    problem: Problem | BadRow
    try:
        problem = reader.problem(place, fields)
    except FieldError as error:
        problem = BadRow(place, str(error), fields.row)
    if supervised or isinstance(problem, BadRow) or fields.text("response", "completion", "output"):
        with suppress(FieldError):
            chat = as_chat(place, fields)
            return chat if isinstance(problem, BadRow) else replace(problem, messages=chat.messages)
    return problem
