"""`megatron-rl data`: looks at prompt files as the trainer would."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megatron_rl.cli import curate
from megatron_rl.cli.arguments import NO_MODEL, ConfigOption, check_data_early, load_for_files, split_arguments
from megatron_rl.config import Config, load_config, shipped_configs
from megatron_rl.config.stages import stage_configs
from megatron_rl.config.text import leaves, parse_overrides
from megatron_rl.utils.console import echo
from megatron_rl.utils.errors import DataError
from megatron_rl.utils.escapes import json_line
from moe.errors import ModelError

if TYPE_CHECKING:
    from megatron_rl.data.problems import BadRow, Problem
    from megatron_rl.data.tokenizer import Tokenizer
    from moe.architecture import Architecture
    from moe.folder import ModelFolder

app = typer.Typer(help="Look at data as the trainer would, and filter it.", no_args_is_help=True)
app.add_typer(curate.app)
_Arguments = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE KEY=VALUE", help="Data sources or a config, and then key=value overrides."),
]


def _configure(arguments: Sequence[str], config: str | None) -> Config:
    sources, overrides = split_arguments(arguments)
    if len(sources) == 1 and (sources[0].lower().endswith((".yaml", ".yml")) or sources[0] in shipped_configs()):
        return load_config(sources[0], overrides)
    return load_for_files(arguments, config)


@app.command()
def show(
    arguments: _Arguments,
    config: ConfigOption = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Stop after this many rows.")] = None,
) -> None:
    """Print each row as the trainer understands it, as one JSON object; with model.path=MODEL, its tokens too."""
    resolved = _configure(arguments, config)
    # A model that only the config names is not opened, since that may take a download.
    names_model = "model.path" in dict(leaves(parse_overrides(split_arguments(arguments)[1])))
    model = None
    if names_model:
        if limit is None:  # Otherwise the rows that are shown may all come before a damaged one.
            check_data_early(resolved)
        model = _open_if_possible(resolved.model.source)
    rows = chain.from_iterable(_rows_to_show(each, model) for each in stage_configs(resolved))
    sys.stdout.writelines(map(json_line, islice(rows, limit)))


def _open_if_possible(source: str) -> "ModelFolder | None":
    from moe.opening import open_model

    try:
        return open_model(source)
    except ModelError as error:
        echo(f"The rows are shown without their prompts, since {error}", err=True)
        return None


def _rows_to_show(config: Config, model: "ModelFolder | None") -> Iterator[dict[str, Any]]:
    from megatron_rl.data.problems import BadRow
    from megatron_rl.data.readers import row_reader
    from megatron_rl.rewards.rubric import Rubric

    data = config.data
    rubric = Rubric(config)
    tokenizer = _tokenizer_of(model, config) if model else None
    read = row_reader(config, held_out=False)
    for parsed in chain.from_iterable(read(source, data) for source in data.train):
        problem = parsed if isinstance(parsed, BadRow) else _checked(parsed, config, tokenizer)
        if isinstance(problem, BadRow):
            if not data.skip_bad_rows:
                raise DataError(problem.message)
            echo(f"Left out {problem.message}", err=True)
            continue
        row: dict[str, Any] = {"messages": problem.messages}
        if problem.chosen:
            row |= {"chosen": problem.chosen, "rejected": problem.rejected}
        else:
            grader = None if config.is_supervised else next(iter(rubric.weights(problem)), None)
            row |= {"answer": problem.answer, "grader": grader}
        if problem.tools:
            row["tools"] = problem.tools
        if problem.template_variables:
            row["chat_template_kwargs"] = problem.template_variables
        if problem.tests:
            row["tests"] = {"kind": problem.tests.kind, "count": len(problem.tests.cases)}
        if tokenizer and problem.chosen:
            row |= _pair_tokens(problem, tokenizer)
        elif tokenizer:
            row |= _chat_tokens(problem, tokenizer) if config.is_supervised else _prompt_tokens(problem, tokenizer)
        yield row


def _checked(problem: "Problem", config: Config, tokenizer: "Tokenizer | None") -> "Problem | BadRow":
    from megatron_rl.data.fields import FieldError
    from megatron_rl.data.problems import BadRow
    from megatron_rl.experience.datasets import check_demonstration

    try:
        if tokenizer:
            tokenizer.require_support(problem)
        if config.is_supervised:
            check_demonstration(tokenizer, problem)
    except FieldError as error:
        return BadRow(problem.place, str(error), problem.row)
    return problem


def _prompt_tokens(problem: "Problem", tokenizer: "Tokenizer") -> dict[str, Any]:
    return {"prompt": tokenizer.prompt_texts([problem])[0], "prompt_ids": tokenizer.encode([problem])[0].tolist()}


def _chat_tokens(problem: "Problem", tokenizer: "Tokenizer") -> dict[str, Any]:
    """The prompt of the first trained reply, all that follows it, and the parts of that which are trained on."""
    from rollout.types import turns_of

    first_reply = [turn["role"] for turn in problem.messages].index("assistant")
    prompt_ids, ids, trained = tokenizer.encode_chat(problem)
    prompt = _prompt_tokens(replace(problem, messages=problem.messages[:first_reply]), tokenizer)
    masked = tokenizer.decode_all(prompt_ids[len(prompt["prompt_ids"]) :])
    return {
        "prompt": prompt["prompt"] + masked,
        "prompt_ids": prompt_ids.tolist(),
        "response": tokenizer.decode_all(ids),
        "response_ids": ids.tolist(),
        "trained": [tokenizer.decode_all(turn) for turn in turns_of(ids, trained)],
        "trained_ids": [turn.tolist() for turn in turns_of(ids, trained)],
    }


def _pair_tokens(pair: "Problem", tokenizer: "Tokenizer") -> dict[str, Any]:
    """The prompt, and of each side all that follows it and the parts of that which are trained on."""
    from rollout.types import turns_of

    prompt_ids, sides = tokenizer.encode_pair(pair)
    row: dict[str, Any] = {"prompt": tokenizer.decode_all(prompt_ids), "prompt_ids": prompt_ids.tolist()}
    for name, (ids, trained) in zip(("chosen", "rejected"), sides, strict=True):
        row[f"{name}_ids"] = ids.tolist()
        row[f"{name}_trained"] = [tokenizer.decode_all(turn) for turn in turns_of(ids, trained)]
    return row


@app.command()
def check(arguments: _Arguments, config: ConfigOption = None) -> None:
    """Count rows, bad rows and duplicates; with model.path=MODEL, overlong prompts too. Exits with 2 on a bad row."""
    resolved = _configure(arguments, config)
    model = None
    if resolved.model.path != NO_MODEL:
        check_data_early(resolved)
        model = _load_tokenizer_and_shape(resolved)
    for stage, each in zip_longest(resolved.stages, stage_configs(resolved)):
        if stage:
            echo(f"Stage {stage.name}")
        _check(each, model)
    if not model:
        echo("To count overlong prompts, add model.path=MODEL")


def _check(config: Config, model: "tuple[Tokenizer, Architecture] | None") -> None:
    from megatron_rl.data.dataset import findings, require_usable
    from megatron_rl.experience.datasets import open_dataset

    data = config.data
    datasets = []
    for sources, held_out in ((data.train, False), (data.eval, True)):
        if not sources:
            continue
        dataset = open_dataset(config, sources, held_out, model, max_rows=None)
        datasets.append(dataset)
        stats = dataset.stats
        echo(f"{', '.join(source.path for source in sources)}: {stats.rows} rows, {len(dataset)} usable")
        lines = [f"{count} graded by {grader}" for grader, count in stats.graders.items()]
        if model:
            lines.append(f"The longest usable {'pair' if stats.pairs else 'prompt'} has {stats.longest} tokens.")
        for line in [*lines, *findings(dataset, data)]:
            echo(f"  {line}")
        require_usable(dataset, sources, data)
    if len(datasets) == 2 and (shared := datasets[1].shared_with(datasets[0])):
        echo(f"  {shared} of them are also trained on.")


def _load_tokenizer_and_shape(config: Config) -> "tuple[Tokenizer, Architecture]":
    from moe.opening import open_model

    model = open_model(config.model.source)
    return _tokenizer_of(model, config), model.architecture


def _tokenizer_of(model: "ModelFolder", config: Config) -> "Tokenizer":
    from megatron_rl.data.tokenizer import Tokenizer
    from megatron_rl.environments.tool_schemas import tool_schemas

    return Tokenizer.of(model, config, tool_schemas(config.environment))
