"""Arguments that several commands take."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.config import Config, load_config, loading
from megatron_rl.config.text import Tree, merge
from megatron_rl.utils.errors import ConfigError

NO_MODEL = "<none>"
NO_DATA: Tree = {"data": {"train": "builtin:arithmetic"}}
"""Defaults for a command that reads none."""
ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value, such as optimizer.lr=1e-6.")]
ConfigOption = Annotated[str | None, typer.Option("--config", help="A config to take the settings from.")]


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Paths, and overrides. A path may hold an equals sign too."""
    overrides = [each for each in arguments if re.match(r"\+*[\w.]+=", each) and not Path(each[:250]).exists()]
    return [each for each in arguments if each not in overrides], overrides


def load_for_files(
    sources: Sequence[str],
    config: str | None,
    overrides: Sequence[str],
    forced: Tree | None = None,
    keep_eval: bool = False,
) -> Config:
    """For commands that work on files, and may have no model."""
    data: Tree = {"train": list(sources)} | ({} if keep_eval else {"eval": []})
    files: Tree = {"stages": None} | ({"data": data, "trainer": {"val_only": False}} if sources else {})
    return load_config(config, overrides, {"model": {"path": NO_MODEL}}, merge(files, forced or {}))


def load_for_selection(arguments: Sequence[str], config: str | None) -> Config:
    candidates, overrides = split_arguments(arguments)
    forced: Tree = {"stages": None, "trainer": {"val_only": False}, "select": {"candidates": candidates}}
    resolved = load_config(config, overrides, {"model": {"path": NO_MODEL}}, forced)
    if not candidates:
        raise ConfigError("name the candidates: run folders, checkpoints or models")
    if resolved.is_supervised or resolved.rollout.engine == "replay":
        raise ConfigError("entropy is measured on RL prompts, so --config should be that of an RL run that generates")
    return resolved


def load_for_evaluation(arguments: Sequence[str]) -> Config:
    return loading.load_for_evaluation(*_one_source(arguments))


def load_for_doctor(arguments: Sequence[str]) -> Config:
    """It reads neither the model nor the data, so a config need not name them."""
    return load_config(*_one_source(arguments), {"model": {"path": NO_MODEL}, **NO_DATA}, name="doctor")


def _one_source(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    paths, overrides = split_arguments(arguments)
    if len(paths) > 1:
        raise ConfigError(f"'{paths[1]}' is not an override. Write key=value, such as data.eval=test.jsonl")
    return next(iter(paths), None), overrides
