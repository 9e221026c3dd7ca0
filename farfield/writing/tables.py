"""The one writer of tables, for verdicts, features and results: Parquet, CSV or JSON Lines."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_FORMATS = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl"}


def write_table(file: Path, kind: str, schema: "pa.Schema", blocks: Iterable["pa.Table"]) -> None:
    """Write blocks of rows as they come, in one of `TABLE_FORMATS`. `file` is one that `writing` staged."""
    if kind == "parquet":
        _write_parquet(file, schema, blocks)
        return
    with file.open("w", encoding="utf-8", newline="") as stream:
        if kind == "csv":
            write_csv(stream, schema.names, (record.values() for record in _records(blocks)))
        else:
            stream.writelines(json.dumps(for_json(record), default=str) + "\n" for record in _records(blocks))


def write_csv(stream: IO[str], columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a header and rows, in which no text can run as a spreadsheet's formula. None is left empty."""
    plain = csv.writer(stream, lineterminator="\n")
    quoting = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in itertools.chain([columns], rows):
        cells = [_inert(cell) for cell in row]
        # Before Python 3.13, `csv` quotes a carriage return only if lines end in one.
        has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoting if has_return else plain).writerow(cells)


def for_json(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return {
        name: None if isinstance(cell, float) and not math.isfinite(cell) else cell
        for name, cell in record.items()
    }


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    risky = (
        isinstance(value, str)
        and re.match(r"\s*[=+\-@]|[\t\r]", value)
        and not re.fullmatch(r"-?[\d.]+", value)
    )
    return f"'{value}" if risky else value


def _records(blocks: Iterable["pa.Table"]) -> Iterator[dict[str, Any]]:
    for block in blocks:
        yield from block.to_pylist()


def _write_parquet(file: Path, schema: "pa.Schema", blocks: Iterable["pa.Table"]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [field.name for field in schema if field.type == pa.string()]
    with file.open("wb") as stream, pq.ParquetWriter(stream, schema, use_dictionary=texts) as writer:
        for block in blocks:
            writer.write_table(block)
