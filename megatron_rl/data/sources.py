"""Finds the files that a source names: one file, a glob, a folder or a hub data set."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import yaml

from megatron_rl.config.data import BUILT_IN, DATA_SUFFIXES, HUB, DataConfig, DataSource, EvalSource
from megatron_rl.config.fields import as_list
from megatron_rl.config.text import MAX_YAML_CHARACTERS, compose_yaml
from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.data.directory import demonstrations, questions
from megatron_rl.data.fields import plain_name
from megatron_rl.data.files import PlacedRow, Row, read_file
from megatron_rl.data.gym import GymTask
from megatron_rl.data.largest import largest_rows
from megatron_rl.data.miniature import miniature_sources
from megatron_rl.data.names import configured, known_columns
from megatron_rl.data.tasksets import taskset_rows
from megatron_rl.data.totals import without_totals_and_headers
from megatron_rl.utils.errors import DataError
from moe.hub import download
from rollout.textfile import read_text

_BUILT_IN: dict[str, Callable[[], list[Row]]] = {
    "builtin:arithmetic": partial(arithmetic_rows, held_out=False),
    "builtin:arithmetic-held-out": partial(arithmetic_rows, held_out=True),
    "builtin:largest": partial(largest_rows, "train"),
    "builtin:largest-validation": partial(largest_rows, "validation"),
    "builtin:largest-held-out": partial(largest_rows, "held-out"),
    "builtin:directory": partial(questions, "train"),
    "builtin:directory-held-out": partial(questions, "held-out"),
    "builtin:directory-demonstrations": demonstrations,
    **{BUILT_IN + name: rows for name, rows in miniature_sources().items()},
}
_SPLITS = ("train", "test", "validation", "val", "dev")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"[-_.]?\d+-of-\d+.*|[-_.]?(?<!\d)0\d{2,}$")


def read_source(source: DataSource, config: DataConfig) -> Iterator[tuple[str, Iterator[PlacedRow]]]:
    """Yields each file's benchmark name and its rows."""
    if source.path.startswith(BUILT_IN):
        if source.path not in _BUILT_IN:
            raise DataError(f"{source.path} does not exist. The built-in sources are {', '.join(_BUILT_IN)}")
        rows = enumerate(_BUILT_IN[source.path](), 1)
        yield source.path.removeprefix(BUILT_IN), ((f"{source.path}, row {number}", row) for number, row in rows)
    elif source.is_endless:
        task = GymTask(source)
        yield task.name, task.first_rows()
    elif source.verifiers_id:
        yield Path(source.verifiers_id).name.removesuffix(".py"), taskset_rows(source.verifiers_id, source)
    elif source.path.startswith(HUB):
        name, files = _hub_files(source)
        yield from ((name, _file_rows(file, source, config)) for file in files)
    else:
        yield from ((_benchmark_name(file), _file_rows(file, source, config)) for file in _local_files(source))


def _file_rows(file: Path, source: DataSource, config: DataConfig) -> Iterator[PlacedRow]:
    known = known_columns(source, config)
    rows = read_file(file, lambda name: plain_name(name) in known)
    if config.keep_totals_and_headers:
        return rows
    return without_totals_and_headers(rows, configured("prompt_field", source, config))


def _local_files(source: DataSource) -> list[Path]:
    path = Path(source.path)
    if path.is_dir():
        return _files_of_split(source, path, _card_patterns(source, path))
    if source.split or source.subset:
        raise DataError(f"{path} is no folder and no hub data set, so it has no split or subset")
    if path.exists() or not glob.has_magic(source.path):
        return [path]
    matches = sorted(map(Path, glob.glob(source.path, recursive=True)))  # noqa: PTH207 - the pattern is absolute
    files = [match for match in matches if not match.is_dir()]
    if not files:
        raise DataError(f"no file matches {path}")
    return files


def _hub_files(source: DataSource) -> tuple[str, list[Path]]:
    """Downloads a hub data set's files. Returns its name as a benchmark, and the files of the chosen split."""
    from huggingface_hub import parse_hf_uri

    try:
        uri = parse_hf_uri(source.path)
    except ValueError as error:
        raise DataError(str(error)) from None

    def fetch(patterns: Sequence[str]) -> Path:
        # To the hub's client, * also crosses folders, but **/ needs one.
        wanted = [pattern.replace("**/", "*") for pattern in patterns]
        return download(uri.id, wanted, uri.revision, "dataset", DataError)

    pattern = uri.path_in_repo
    patterns = [pattern, f"{pattern}/**"] if pattern else _card_patterns(source, fetch(["README.md"]))
    folder = fetch(patterns or [f"*{suffix}{packed}" for suffix in DATA_SUFFIXES for packed in ("", ".gz")])
    name = "-".join(filter(None, [Path(uri.id).name, source.subset]))
    return name, _files_of_split(source, folder, patterns, bool(pattern))


def _card_patterns(source: DataSource, folder: Path) -> list[str]:
    """The globs that a data set's README gives for the chosen subset and split, if it gives any."""
    card = folder / "README.md"
    header = re.match(r"(---\n.*?)\n---", read_text(card, MAX_YAML_CHARACTERS) if card.is_file() else "", re.DOTALL)
    if not header:
        return []
    try:
        settings = yaml.SafeLoader("").construct_document(compose_yaml(header[1], str(card)))
        configs = {each["config_name"]: each for each in settings["configs"]}
        default = next((name for name, each in configs.items() if each.get("default") or name == "default"), None)
        subset = source.subset or default or (next(iter(configs)) if len(configs) == 1 else None)
        if subset not in configs:
            raise DataError(
                f"{source.path} has the subsets {', '.join(configs)}. Choose one: {_example(source, 'subset')}"
            )
        splits: dict[str, list[str]] = {}
        for each in as_list(configs[subset]["data_files"]):
            split, paths = ("train", each) if isinstance(each, str) else (each["split"], each["path"])
            splits.setdefault(split, []).extend(as_list(paths))
    except (KeyError, TypeError, yaml.YAMLError):
        return []
    return splits[_choose_split(source, list(splits))]


def _files_of_split(source: DataSource, folder: Path, patterns: list[str], user_patterns: bool = False) -> list[Path]:
    """The data files of one split, so that a test set is never trained on by accident.

    The `datasets` library would put Test.jsonl into the training split, since it knows only lower-case names.
    """
    root = folder if patterns else folder / (source.subset or "")
    # A trailing ** matches only folders before Python 3.13.
    found = {path for pattern in patterns or ["**"] for path in root.glob(re.sub(r"\*\*$", "**/*", pattern))}
    files = sorted(path for path in found if _holds_rows(path, root))
    if not files:
        where = f" in {source.subset}" if source.subset else ""
        raise DataError(f"{source.path} has no parquet, JSON or CSV files{where}")
    if patterns and not user_patterns:
        return files
    splits = {file: _split_named_in(file.relative_to(root), source.split) for file in files}
    if not source.split and (not any(splits.values()) or (patterns and len(set(splits.values())) == 1)):
        return files
    split = _choose_split(source, sorted({name or "unnamed" for name in splits.values()}))
    return [file for file in files if (splits[file] or "unnamed") == split]


def _holds_rows(path: Path, root: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in path.relative_to(root).parts)
    is_data = path.name.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    return is_data and not hidden and path.name not in _NOT_ROWS and not path.is_dir()


def _split_named_in(path: Path, wanted: str | None) -> str | None:
    names = [wanted, *_SPLITS] if wanted else _SPLITS
    return next((name for name in names if re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", str(path), re.I)), None)


def _choose_split(source: DataSource, splits: list[str]) -> str:
    """The split that the source names, or else the usual one for training or for evaluation."""
    usual = _SPLITS[1:] if isinstance(source, EvalSource) else _SPLITS[:1]
    only = splits[0] if len(splits) == 1 and (isinstance(source, EvalSource) or splits[0] not in _SPLITS) else None
    chosen = source.split or next((name for name in usual if name in splits), only)
    # Files that name no split may belong with any.
    if chosen is None or chosen not in splits or ("unnamed" in splits and not source.split):
        raise DataError(
            f"{source.path} has the splits {', '.join(splits)}. Name files with a glob, or choose a split: "
            + _example(source, "split")
        )
    return chosen


def _example(source: DataSource, key: str) -> str:
    """How to write the source with `key` set, for an error message."""
    return f"{{path: {source.path}, {key}: NAME}}"


def _benchmark_name(file: Path) -> str:
    """The file's name without its shard number. For a name such as train, it is the folder's name."""
    stem = _SHARD.sub("", Path(file.name.removesuffix(".gz")).stem)
    if stem.lower() not in (*_SPLITS, "data", "part", ""):
        return stem
    return next((folder.name for folder in file.parents if folder.name not in (*_SPLITS, "data")), stem)
