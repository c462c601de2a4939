"""Writes rows as JSON lines or parquet, whole or not at all."""

import gzip
import json
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, time
from decimal import Decimal
from itertools import batched
from pathlib import Path
from typing import IO, Any

from megatron_rl.data.files import Row
from megatron_rl.utils.errors import DataError
from moe.durable import replacing

_SUFFIXES = (".jsonl", ".jsonl.gz", ".parquet")
_BATCH_ROWS = 1024


def report_path(output: Path) -> Path:
    """The file that lists the removed rows."""
    return output.with_name(f"{output.name}.removed")  # Not .jsonl, or a folder of data would take it for more.


def require_new_output(path: Path) -> None:
    """Raises unless `path` is a new file of a known format, in a folder that can be written."""
    if not path.name.lower().endswith(_SUFFIXES):
        raise DataError(f"--output is {path}, and should end in {', '.join(_SUFFIXES)}")
    if path.exists() or path.is_symlink():
        raise DataError(f"{path} already exists, and will not be overwritten. Choose another --output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise DataError(f"cannot write to {path.parent}: {error.strerror}") from None
    if report_path(path).exists() and not report_path(path).is_file():
        raise DataError(f"{report_path(path)} is in the way. Choose another --output")


def json_line(row: Any, default: Callable[[Any], str]) -> bytes:
    """Encodes a row as one line. Half of a surrogate pair goes back to the escape that it was read from."""
    return json.dumps(row, ensure_ascii=False, default=default).encode(errors="backslashreplace") + b"\n"


@contextmanager
def writing_rows(path: Path) -> Iterator[Callable[[str, Row], object]]:
    """Opens `path`, and yields a function that writes a row, given its place and the row."""
    with ExitStack() as cleanup:
        file: Any = cleanup.enter_context(replacing(path))
        if path.suffix.lower() == ".parquet":
            spill = cleanup.enter_context(tempfile.TemporaryFile(dir=path.parent))
            yield lambda _, row: pickle.dump(row, spill)
            _write_parquet(spill, file)
            return
        if path.suffix.lower() == ".gz":
            file = cleanup.enter_context(gzip.GzipFile(path.stem, "wb", fileobj=file))
        yield lambda place, row: file.write(json_line(row, lambda value: _as_json(value, place)))


def _as_json(value: Any, place: str) -> str:
    if isinstance(value, Decimal | date | time):
        return str(value)
    raise DataError(f"{place}: JSON cannot hold its {type(value).__name__} value. Write a .parquet file instead")


def _write_parquet(spill: IO[bytes], file: IO[bytes]) -> None:
    """Writes the spilled rows in two passes, since a column's type is known only once all its values are seen."""
    import pyarrow
    import pyarrow.parquet

    end = spill.tell()

    def rows() -> Iterator[Row]:
        spill.seek(0)
        while spill.tell() < end:
            yield pickle.load(spill)

    try:
        schemas = [pyarrow.schema(pyarrow.array(batch).type) for batch in batched(rows(), _BATCH_ROWS)]
        schema = pyarrow.unify_schemas(schemas or [pyarrow.schema([])], promote_options="permissive")
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for batch in batched(rows(), _BATCH_ROWS):
                writer.write_table(pyarrow.Table.from_pylist(list(batch), schema))
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise DataError(f"these rows do not fit one parquet schema: {error}. Write a .jsonl file instead") from None
