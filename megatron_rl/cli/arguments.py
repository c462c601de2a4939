"""The arguments that several commands share, and the ways in which commands load a config from them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.config import Config, load_config
from megatron_rl.config.text import Tree, merge
from megatron_rl.utils.errors import ConfigError

NO_MODEL = "<none>"
"""The default `model.path` of a command that can work without a model."""
_WITHOUT_MODEL: Tree = {"model": {"path": NO_MODEL}}
NO_DATA: Tree = {"data": {"train": "builtin:arithmetic"}}
"""The default data of a command that never reads it."""
ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as quickstart.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the config, such as optimizer.lr=1e-6.")
]
ConfigOption = Annotated[
    str | None, typer.Option("--config", help="A YAML file or a shipped config to take the settings from.")
]


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separates paths from overrides. An argument that looks like `key=value` is a path if that file exists."""
    # The slice keeps a long override from raising "File name too long".
    overrides = [each for each in arguments if re.match(r"\+*[\w.]+=", each) and not Path(each[:250]).exists()]
    return [each for each in arguments if each not in overrides], overrides


def load_for_files(
    arguments: Sequence[str], config: str | None, forced: Tree | None = None, keep_eval: bool = False
) -> Config:
    """The config of a command that works on data files, perhaps without a model. The files replace `data.train`."""
    sources, overrides = split_arguments(arguments)
    settings: Tree = {"stages": None}
    if sources:
        settings |= {"data": {"train": list(sources)}, "trainer": {"val_only": False}}
        if not keep_eval:
            settings["data"]["eval"] = []
    return load_config(config, overrides, _WITHOUT_MODEL, merge(settings, forced or {}))


def check_data_early(config: Config) -> None:
    """For commands that go on to import torch, which takes seconds and gigabytes."""
    from megatron_rl.data.first_rows import read_first_rows

    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the driver reads data.
        read_first_rows(config)


def load_for_selection(arguments: Sequence[str], config: str | None) -> Config:
    candidates, overrides = split_arguments(arguments)
    forced: Tree = {"stages": None, "trainer": {"val_only": False}, "select": {"candidates": candidates}}
    resolved = load_config(config, overrides, _WITHOUT_MODEL, forced)
    if not candidates:
        raise ConfigError("name the candidates: run folders, checkpoints or models")
    if resolved.is_supervised or resolved.rollout.engine == "replay":
        raise ConfigError("entropy is measured on RL prompts, so --config should be that of an RL run that generates")
    return resolved


def load_for_doctor(arguments: Sequence[str]) -> Config:
    """The doctor reads neither the model nor the data, so its config need not name them."""
    return load_config(*source_and_overrides(arguments), _WITHOUT_MODEL | NO_DATA, name="doctor")


def source_and_overrides(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """As `split_arguments`, for a command that takes at most one path."""
    paths, overrides = split_arguments(arguments)
    if len(paths) > 1:
        raise ConfigError(f"'{paths[1]}' is not an override. Write key=value, such as data.eval=test.jsonl")
    return next(iter(paths), None), overrides
