"""Finds a config, follows its `base` chain, applies overrides and validates the result."""

import logging
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.config.messages import validated
from megatron_rl.config.schema import Config, config_tree
from megatron_rl.config.stages import merge_with_stages, plan_stages, resolve_stages, stages_as_list
from megatron_rl.config.text import MAX_YAML_CHARACTERS, Overrides, Tree, leaves, parse_overrides, parse_yaml
from megatron_rl.utils.errors import ConfigError
from moe.errors import first_few
from rollout.textfile import read_text

_log = logging.getLogger(__name__)
_MAX_BASES = 32
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package. A checkout has them at its top level.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def load_config(
    source: str | os.PathLike[str] | None,
    overrides: Overrides = (),
    defaults: Tree | None = None,
    forced: Tree | None = None,
    name: str = "eval",
) -> Config:
    """Load a YAML file or a shipped config by name, then apply `key=value` overrides.

    A command may give `defaults`, which the file and the overrides win over, and `forced` values, which win over
    everything. Without a file, the run folder is named after `name`.
    """
    path = None if source is None else _locate(os.fspath(source), Path(), ())
    given = parse_overrides(overrides)
    from_overrides = _without_empty_sections(given)
    for section in sorted(given.keys() - from_overrides.keys()):
        _log.warning("%s=null changes nothing. Clear a section's keys one by one, as in %s.KEY=null", section, section)
    from_file = _read(path, ()) if path else None
    tree: Tree = {"model": {}, "trainer": {"output_dir": f"runs/{path.stem if path else name}"}}
    for layer in (defaults, from_file, from_overrides, forced):
        tree = merge_with_stages(tree, layer or {})
    config = validated(tree | {"stages": stages_as_list(tree.get("stages"))})
    if config.stages:
        config = resolve_stages(config, from_overrides)
    _warn_of_unused_steps(config, from_overrides)
    return config


def _warn_of_unused_steps(config: Config, overrides: Tree) -> None:
    """Warn if an override of `trainer.steps` loses to `sft.epochs`. A file may hold both keys, as a run's own does."""
    keys = {key for key, _ in leaves(overrides)}
    if not any(key.endswith("trainer.steps") for key in keys):
        return
    runs = {f"stages.{each.stage.name}.": each.config for each in plan_stages(config)} or {"": config}
    for prefix, run in runs.items():
        if f"{prefix}trainer.steps" in keys and run.sft.epochs:
            _log.warning(
                f"{prefix}trainer.steps has no effect, since sft.epochs={run.sft.epochs} decides the steps. "
                f"To choose them yourself, add {prefix}sft.epochs=null"
            )


def load_for_evaluation(source: str | None, overrides: Overrides) -> Config:
    """Load a config that only evaluates. `source` may also be a run folder, a checkpoint or a model's folder."""
    forced: Tree = {"trainer": {"val_only": True}}
    if not source or not (folder := Path(source).expanduser().absolute()).is_dir():
        return load_config(source, overrides, forced=forced)
    # Opening an adapter as a model says how to name it and its base.
    if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
        defaults = {"model": {"path": str(folder)}, "evaluation": {"checkpoint": "none"}}
        return load_config(None, overrides, defaults, forced)
    if (folder / "state.zip").is_file():
        forced["evaluation"] = {"checkpoint": str(folder)}
        folder = folder.parent.parent
    if not (folder / "config.yaml").is_file():
        raise ConfigError(
            f"{source} is no run folder, no model and no checkpoint inside its run. For a checkpoint that was moved, "
            "give a config and evaluation.checkpoint=PATH"
        )
    forced["trainer"]["output_dir"] = str(folder)
    return load_config(folder / "config.yaml", overrides, forced=forced)


def with_base(tree: Tree, files: tuple[Path, ...] = ()) -> Tree:
    """Merge a tree over the config that its `base` names. `files` is the chain so far, ending with the tree's own."""
    tree = _without_empty_sections(tree)
    base = tree.pop("base", None)
    if base is None:
        return tree
    if not isinstance(base, str):
        place = f"{files[-1]}: " if files else ""
        raise ConfigError(f"{place}base must be one file or one shipped config's name")
    if len(files) > _MAX_BASES:
        raise ConfigError(f"{files[0]}: its chain of bases has more than {_MAX_BASES} files, which is the limit")
    folder = files[-1].parent if files else Path()
    inherited = merge_with_stages({}, _read(_locate(base, folder, files), files))
    return merge_with_stages(inherited, tree)


def dump_config(config: Config) -> str:
    return dump_yaml(config_tree(config))


def dump_yaml(tree: Tree, **layout: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **layout)


class _Dumper(yaml.SafeDumper):
    """Spells out line breaks. By default they become blank lines, and the rarer kinds come back as spaces."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _locate(name: str, folder: Path, children: tuple[Path, ...]) -> Path:
    """Find a config in `folder`, or else among the shipped ones. `children` are the files that inherit from it."""
    shipped = shipped_configs()
    path = folder / Path(name).expanduser()
    files = [file for file in (path, Path(f"{path}.yaml")) if file.is_file()]
    if name in shipped:
        files.append(shipped[name])
    for file in files:
        # A user's quickstart.yaml may say `base: quickstart` and mean the shipped one.
        if file.resolve() not in children:
            return file.resolve()
    if files:
        raise ConfigError(f"{children[-1]}: 'base: {name}' makes a config inherit from itself")
    prefix = f"{children[-1]}: base " if children else ""
    raise ConfigError(f"{prefix}{name} is neither a file nor a shipped config{_advice(name, path, list(shipped))}")


def _advice(name: str, path: Path, shipped: list[str]) -> str:
    """The end of the error for a config that was not found, which names what was likely meant."""
    if re.match(r"\+*[\w.]+=", name):
        return ". Name a config first, and put the overrides after it"
    if path.is_dir():
        inside = [str(Path(name, file.name)) for file in _yaml_files(path)]
        return f", but a folder. Name a YAML file{f', such as {first_few(inside)}' if inside else ''}"
    beside = [str(Path(name).parent / file.name) for file in _yaml_files(path.parent)]
    if similar := get_close_matches(name, [*beside, *shipped], n=1, cutoff=0.8):
        return f". Did you mean {similar[0]}?"
    return f" ({', '.join(shipped)})"


def _yaml_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in ("*.yaml", "*.yml") for file in folder.glob(pattern))


def _read(path: Path, children: tuple[Path, ...]) -> Tree:
    return with_base(parse_yaml(read_text(path, MAX_YAML_CHARACTERS), str(path)), (*children, path))


def _without_empty_sections(tree: Tree) -> Tree:
    """Drop null sections. A section whose keys are all commented out reads as null, and should change nothing."""
    sections = Config.model_fields.keys() - {"stages", "teacher"}  # These are lists, which null empties.
    return {key: value for key, value in tree.items() if value is not None or key not in sections}
