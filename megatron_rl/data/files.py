"""Streams the rows of one file: parquet, Arrow, JSON or delimited text."""

import csv
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import peekable, takewhile_inclusive

from megatron_rl.utils.errors import DataError
from rollout.textfile import open_text, read_json_rows

_log = logging.getLogger(__name__)
_SEPARATORS = "\t,;|"
_BATCH_ROWS = 128
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")

type Row = dict[str, Any]
type PlacedRow = tuple[str, Row]
"""A row's place, such as "a.csv, line 3", and the row."""


def read_file(path: Path) -> Iterator[PlacedRow]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".zst", ".xz", ".bz2"):
        raise DataError(f"{path}: {suffix} files cannot be read. Save it as parquet, JSON or CSV, gzipped or not")
    if suffix in (".parquet", ".pq", ".arrow"):
        rows = _columnar_rows(path, suffix == ".arrow")
    elif suffix in (".csv", ".tsv", ".tab"):
        rows = _delimited_rows(path)
    else:
        rows = read_json_rows(path)
    rows = peekable(rows)
    if not rows:
        raise DataError(f"{path} has no rows")
    return rows


def _columnar_rows(path: Path, is_arrow: bool) -> Iterator[PlacedRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if is_arrow and file.peek(6).startswith(b"ARROW1"):
                whole = pyarrow.ipc.open_file(file)
                batches = map(whole.get_batch, range(whole.num_record_batches))
            elif is_arrow:
                batches = pyarrow.ipc.open_stream(file)
            else:  # Unbuffered, it would read whole row groups.
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        kind = "Arrow" if is_arrow else "parquet"
        raise DataError(f"cannot read {path} as {kind}: {getattr(error, 'strerror', None) or error}") from None


def _delimited_rows(path: Path) -> Iterator[PlacedRow]:
    records = _records(path)
    place, _, header = next(records, ("", "", []))
    names = [name.strip() for name in header]
    repeated = [name for name, count in Counter(name.lower() for name in names).items() if name and count > 1]
    if repeated:
        raise DataError(f"{place}: the header names {repeated[0]} twice")
    warned = False
    for place, separator, cells in records:
        if any(map(str.strip, cells[len(names) :])):
            raise DataError(
                f"{place}: {len(cells)} cells, but the header has {len(names)} ({', '.join(names)}). The header must "
                "come first, and a cell that holds the separator needs quotes"
            )
        if separator != "," and not warned and (cell := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
            _log.warning("%s: %s is read as written. If that is a decimal comma, make it a point.", place, cell)
            warned = True
        yield place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _records(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Yields the place, separator and cells of each record that is not blank.

    The header's line decides the separator, unless Excel's `sep=` line comes before it.
    """
    csv.field_size_limit(sys.maxsize)
    with open_text(path) as text:
        head = list(takewhile_inclusive(str.isspace, text))
        first = head[-1] if head else ""
        unquoted = re.sub(r'"[^"]*"', "", first)
        usual = "," if ".csv" in path.name.lower() else "\t"
        # csv.Sniffer would refuse a file with one column.
        separator = max(usual + _SEPARATORS, key=unquoted.count)
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', first):
            separator = declared[1]
            head[-1] = "\n"
        reader = csv.reader(chain(head, text), delimiter=separator, strict=True, skipinitialspace=separator == ",")
        start = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield f"{path}, line {start}", separator, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f'{path}, line {start}: {error}. A cell that starts with " must end with one, and double those inside'
            ) from None
