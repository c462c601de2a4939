"""Opens a model from its folder, its hub id or its built-in name."""

import os
from pathlib import Path

from moe.errors import ModelError
from moe.families import read_config
from moe.folder import COMPANION_FILES, ModelFolder, read_json
from moe.hub import download
from moe.scratch import tiny_moe

TINY_MOE = "builtin:tiny-moe"


def open_model(source: str | os.PathLike[str]) -> ModelFolder:
    """Read a model's config, given its folder or its hub id."""
    source = os.fspath(source)
    if source.startswith("builtin:"):
        if source != TINY_MOE:
            raise ModelError(f"{source} does not exist. The built-in model is {TINY_MOE}")
        source = str(tiny_moe())
    path = Path(source).expanduser()
    if not path.is_dir():
        if path.exists() or source.startswith((".", "/", "~")) or source.count("/") > 1:
            raise ModelError(f"{source} is not a folder. Give a folder with config.json in it, or a hub id")
        path = download(source, list(COMPANION_FILES))
    config = read_json(path / "config.json")
    return ModelFolder(source, path, config, *read_config(config, source))
