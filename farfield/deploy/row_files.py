"""Writing rows of verdicts into Parquet, CSV or JSON Lines, as they come."""

import csv
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from farfield.errors import InputError
from farfield.features.data.names import valid_text
from farfield.query.formats import inert
from farfield.writing import Destination, writing
from farfield.writing.kinds import VERDICTS

Cell = str | float | bool | None
Record = Mapping[str, Cell]

_ROW_GROUP = 8192


def verdict_destination(file: Path, inputs: Sequence[str]) -> Destination:
    """Check the file that verdicts are to be written to."""
    if file.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot tell the format of {file}. End its name in .parquet, .csv or .jsonl.")
    return Destination(file, VERDICTS, inputs)


def write_records(destination: Destination, columns: Sequence[str], records: Iterable[Record]) -> None:
    """Stream the records into a file, which appears once it is whole."""
    with writing(destination) as (staged,):
        _WRITERS[destination.path.suffix.lower()](staged, columns, map(_with_valid_text, records))


def for_json(record: Record) -> Record:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return {
        name: None if isinstance(cell, float) and not math.isfinite(cell) else cell
        for name, cell in record.items()
    }


def _with_valid_text(record: Record) -> Record:
    return {name: valid_text(cell) if isinstance(cell, str) else cell for name, cell in record.items()}


def _write_csv(file: Path, columns: Sequence[str], records: Iterator[Record]) -> None:
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(columns)
        writer.writerows([inert(record[name]) for name in columns] for record in records)


def _write_json_lines(file: Path, _columns: Sequence[str], records: Iterator[Record]) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(for_json(record)) + "\n" for record in records)


def _write_parquet(file: Path, columns: Sequence[str], records: Iterator[Record]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {"score": pa.float64(), "p_value": pa.float64(), "is_ood": pa.bool_()}
    schema = pa.schema([(name, types.get(name.removeprefix("other_"), pa.string())) for name in columns])
    with file.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(records, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


_WRITERS: Mapping[str, Callable[[Path, Sequence[str], Iterator[Record]], None]] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
}
