"""Rows from JSON lines, JSON arrays, parquet files and the built-in task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.errors import DataError
from rollout.textfile import read_json_rows

_BUILT_IN_IS_HELD_OUT = {"builtin:arithmetic": False, "builtin:arithmetic-held-out": True}

type PlacedRow = tuple[str, dict[str, Any]]


def read_rows(source: str) -> list[PlacedRow]:
    """Each row with its place, for error messages."""
    if source in _BUILT_IN_IS_HELD_OUT:
        return list(_numbered(source, arithmetic_rows(_BUILT_IN_IS_HELD_OUT[source])))
    if source.startswith("builtin:"):
        raise DataError(f"{source} does not exist. The built-in sources are {', '.join(_BUILT_IN_IS_HELD_OUT)}")
    path = Path(source)
    rows = list(_parquet_rows(path) if path.suffix.lower() in (".parquet", ".pq") else read_json_rows(path))
    if not rows:
        raise DataError(f"{source} has no rows")
    return rows


def _parquet_rows(path: Path) -> Iterator[PlacedRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            return _numbered(str(path), pyarrow.parquet.ParquetFile(file).read().to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise DataError(f"cannot read {path} as parquet: {getattr(error, 'strerror', None) or error}") from None


def _numbered(source: str, rows: list[dict[str, Any]]) -> Iterator[PlacedRow]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
