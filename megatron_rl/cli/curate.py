"""The filters of `megatron-rl data`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_rl.cli.arguments import NO_MODEL, ConfigOption, load_for_files
from megatron_rl.config import Config
from megatron_rl.config.data import DataConfig
from megatron_rl.config.text import Tree, parse_overrides
from megatron_rl.utils.console import echo
from megatron_rl.utils.errors import ConfigError, DataError

if TYPE_CHECKING:
    from megatron_rl.tools.curation.filtering import Filter, FilterCounts

app = typer.Typer()
_Arguments = Annotated[
    list[str], typer.Argument(metavar="SOURCE KEY=VALUE", help="Data sources, and then key=value overrides.")
]
_Output = Annotated[
    Path, typer.Option("--output", "-o", help="A new .jsonl, .jsonl.gz or .parquet file for the rows that stay.")
]


@app.command()
def dedupe(
    arguments: _Arguments,
    output: _Output,
    threshold: Annotated[float, typer.Option(min=0.3, max=1, help="The similarity of near duplicates.")] = 0.8,
    exact: Annotated[bool, typer.Option("--exact", help="Remove exact duplicates only.")] = False,
    config: ConfigOption = None,
) -> None:
    """Remove rows that repeat an earlier one, exactly or nearly."""
    from megatron_rl.tools.curation.duplicates import find_duplicates

    _run_filter(_configure(arguments, config), partial(find_duplicates, threshold=None if exact else threshold), output)


@app.command()
def decontaminate(
    arguments: _Arguments,
    output: _Output,
    against: Annotated[list[str] | None, typer.Option(help="An evaluation set.", show_default="data.eval")] = None,
    ngram: Annotated[int, typer.Option(min=2, help="So many words in a row make a match.")] = 13,
    config: ConfigOption = None,
) -> None:
    """Remove rows that overlap evaluation sets."""
    from megatron_rl.data.problems import BadRow
    from megatron_rl.tools.curation.contamination import HeldOutIndex
    from megatron_rl.tools.curation.filtering import per_row, read_any

    named = [parse_overrides([f"source={each}"])["source"] or "" for each in against or []]
    resolved = _configure(arguments, config, {"data": {"eval": named}} if named else {})
    problems = []
    if not resolved.data.eval:
        raise ConfigError("name the evaluation sets, each after its own --against")
    for row in read_any(resolved.data.eval, DataConfig() if named else resolved.data):
        if isinstance(row, BadRow):  # To skip it would let its copies through.
            raise DataError(row.message)
        problems.append(row)
    _run_filter(resolved, per_row(HeldOutIndex(problems, ngram).check), output)


@app.command()
def drop_guessable(arguments: _Arguments, output: _Output, config: ConfigOption = None) -> None:
    """Remove multiple-choice, yes-or-no and true-or-false problems."""
    from megatron_rl.tools.curation.filtering import per_row
    from megatron_rl.tools.curation.formats import guessable

    _run_filter(_configure(arguments, config), per_row(guessable), output)


@app.command()
def check_programs(
    arguments: _Arguments,
    output: _Output,
    field: Annotated[str | None, typer.Option(help="The field with the reference programs.")] = None,
    tries: Annotated[int, typer.Option(min=1, help="The most references to try for one problem.")] = 3,
    config: ConfigOption = None,
) -> None:
    """Remove coding problems whose reference programs fail their tests in the sandbox."""
    from megatron_rl.tools.curation import programs

    resolved = _configure(arguments, config)
    _run_filter(resolved, partial(programs.check_programs, config=resolved, field=field, tries=tries), output)


@app.command()
def pass_rate(
    arguments: _Arguments,
    output: _Output,
    lowest: Annotated[
        float | None, typer.Option("--min", min=0, max=1, help="The lowest rate kept.", show_default="above 0")
    ] = None,
    highest: Annotated[
        float | None, typer.Option("--max", min=0, max=1, help="The highest rate kept.", show_default="below 1")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Remove problems that model.path always or never solves, in rollout.group_size tries."""
    resolved = _configure(arguments, config)
    output = output.expanduser()
    band = (1e-9 if lowest is None else lowest, 1 - 1e-9 if highest is None else highest)
    if resolved.model.path == NO_MODEL:
        raise ConfigError("a pass rate needs a model. Add model.path=MODEL")
    if resolved.rollout.engine == "replay" or any(source.is_endless for source in resolved.data.train):
        raise ConfigError("a pass rate needs an engine that generates, and sources that end")
    samples = resolved.rollout.group_size
    if not any(band[0] <= right / samples <= band[1] for right in range(samples + 1)):
        raise ConfigError(f"with rollout.group_size={samples}, no pass rate lies between --min and --max")
    from megatron_rl.tools.curation.output import require_new_output
    from megatron_rl.tools.curation.pass_rate import filter_by_pass_rate
    from megatron_rl.trainer.job import with_workers

    require_new_output(output)
    with_workers(
        resolved,
        lambda job: _print_summary(filter_by_pass_rate(resolved, band, output, job.workers, job.signals), output),
    )


def _configure(arguments: Sequence[str], config: str | None, forced: Tree | None = None) -> Config:
    return load_for_files(arguments, config, forced, keep_eval=True)


def _run_filter(config: Config, row_filter: "Filter", output: Path) -> None:
    from megatron_rl.tools.curation.filtering import apply_filter, read_any

    rows = read_any(config.data.train, config.data, config.is_supervised, config.algorithm.trains_on_pairs)
    output = output.expanduser()
    _print_summary(apply_filter(rows, row_filter, output, config.data.skip_bad_rows), output)


def _print_summary(counts: "FilterCounts", output: Path) -> None:
    from megatron_rl.tools.curation.output import report_path

    echo(f"Kept {counts.kept} of {counts.kept + counts.removed.total()} rows, in {output}")
    for reason, count in counts.kept_unchecked.items():
        echo(f"  {count} unchecked: {reason}")
    echo(f"Removed {counts.removed.total()}, each with its reason in {report_path(output)}")
    for reason, count in counts.removed.most_common():
        echo(f"  {count} {reason}")
