"""`megatron-rl data`: looks at prompt files as the trainer would."""

import json
import sys
from collections.abc import Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_rl.cli.arguments import NO_MODEL, ConfigOption, load_for_files, split_arguments
from megatron_rl.config import Config, load_config, shipped_configs
from megatron_rl.config.data import Source
from megatron_rl.errors import DataError

if TYPE_CHECKING:
    from megatron_rl.data.prompts import PromptRuler

app = typer.Typer(help="Look at prompt files as the trainer would.", no_args_is_help=True)
_Arguments = Annotated[list[str], typer.Argument(help="Data sources or a config, and then key=value overrides.")]


def _configure(arguments: Sequence[str], config: str | None) -> Config:
    sources, overrides = split_arguments(arguments)
    if len(sources) == 1 and (sources[0].lower().endswith((".yaml", ".yml")) or sources[0] in shipped_configs()):
        return load_config(sources[0], overrides)
    return load_for_files(sources, config, overrides)


@app.command()
def show(
    arguments: _Arguments,
    config: ConfigOption = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Stop after this many rows.")] = None,
) -> None:
    """Print each row as the trainer understands it, as one JSON object."""
    from megatron_rl.data.problems import BadRow, read_problems
    from megatron_rl.rewards.rubric import Rubric

    resolved = _configure(arguments, config)
    data, rubric = resolved.data, Rubric(resolved)
    for problem in islice(chain.from_iterable(read_problems(source, data) for source in data.train), limit):
        if isinstance(problem, BadRow):
            if not data.skip_bad_rows:
                raise DataError(problem.message)
            typer.echo(f"Left out {problem.message}", err=True)
            continue
        row = {"messages": problem.messages, "answer": problem.answer, "grader": next(iter(rubric.weights(problem)))}
        tests = {"tests": {"kind": problem.tests.kind, "count": len(problem.tests.cases)}} if problem.tests else {}
        sys.stdout.write(json.dumps(row | tests) + "\n")


@app.command()
def check(arguments: _Arguments, config: ConfigOption = None) -> None:
    """Count rows, bad rows and duplicates; with model.path=MODEL, overlong prompts too. Exits with 2 on a bad row."""
    from megatron_rl.data.dataset import Dataset, findings, require_usable
    from megatron_rl.rewards.rubric import Rubric

    resolved = _configure(arguments, config)
    data, new_tokens = resolved.data, resolved.rollout.max_new_tokens
    splits: list[tuple[Sequence[Source], bool, int]] = [(data.train, False, new_tokens)]
    splits += [(data.eval, True, resolved.evaluation.max_new_tokens or new_tokens)]
    datasets = []
    for sources, evaluating, tokens in (split for split in splits if split[0]):
        ruler = _ruler(resolved, tokens)
        datasets.append(dataset := Dataset(sources, data, Rubric(resolved, evaluating).vet, ruler))
        census = dataset.census
        typer.echo(f"{', '.join(source.path for source in sources)}: {census.rows} rows, {len(dataset)} usable")
        lines = [f"{count} graded by {grader}" for grader, count in census.graders.items()]
        lines += [f"The longest usable prompt has {census.longest} tokens."] * bool(ruler)
        for line in [*lines, *findings(dataset, data)]:
            typer.echo(f"  {line}")
        require_usable(dataset, sources, data)
    if len(datasets) == 2 and (shared := datasets[1].shared_with(datasets[0])):
        typer.echo(f"  {shared} of them are also trained on.")
    if resolved.model.path == NO_MODEL:
        typer.echo("To count overlong prompts, add model.path=MODEL")


def _ruler(config: Config, new_tokens: int) -> "PromptRuler | None":
    if config.model.path == NO_MODEL:
        return None
    from megatron_rl.data.prompts import PromptRuler
    from megatron_rl.data.tokenizer import Tokenizer
    from moe.folder import open_model

    model = open_model(config.model.path)
    tokenizer = Tokenizer(model, config.data.chat_template, config.model.trust_remote_code)
    return PromptRuler(tokenizer, model.architecture, new_tokens, config.data.max_prompt_tokens)
