"""The verdicts that `score -o` has reached so far, kept beside its output so that it can resume."""

import contextlib
import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from farfield.deploy.detector import Verdict
from farfield.errors import InputError, OutputError


class Journal:
    """Verdicts by key. Each `add` is durable, and is kept whole or not at all.

    Verdicts are only appended, since random keys would rewrite pages all over an index with every block.
    `get` finds those of earlier attempts, in a temporary copy that is indexed once.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM verdicts").fetchone()[0])

    def get(self, key: bytes) -> Verdict | None:
        query = "SELECT score, p_value, is_ood, nearest_class FROM earlier WHERE key = ?"
        if (row := self._database.execute(query, [key]).fetchone()) is None:
            return None
        score, p_value, is_ood, nearest_class = row  # SQLite stores NaN as NULL
        return Verdict(None, math.nan if score is None else score, p_value, bool(is_ood), nearest_class)

    def add(self, verdicts: Mapping[bytes, Verdict]) -> None:
        rows = [(key, v.score, v.p_value, v.is_ood, v.nearest_class) for key, v in verdicts.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?)", rows)


@contextlib.contextmanager
def open_journal(output: Path, checksums: Sequence[str]) -> Iterator[Journal]:
    """Begin or resume the journal of `output`, for the exports with these `checksums`.

    Only one process can hold it. It is removed once the work is done, or if it stops with nothing kept.
    """
    file = output.with_name(f"{output.name}.resume")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(file, timeout=0)) as database:
            journal = Journal(database)
            if _begin(database, " ".join(checksums)) != " ".join(checksums):
                raise InputError(
                    f"{output} was begun with another detector, or with another --against. Finish it with "
                    f"that one, choose another file, or delete {file} to start again."
                )
            try:
                yield journal
            except BaseException:
                if not len(journal):
                    file.unlink()
                raise
            file.unlink()
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"Another process is writing {output}.") from None
        if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            raise InputError(f"{file} is damaged. Delete it to start again.") from None
        if file.is_file() and not file.stat().st_size:  # the disk had no room to begin it
            file.unlink()
        raise OutputError(f"Cannot write {file}: {error}. Nothing was replaced.") from None


def _begin(database: sqlite3.Connection, owner: str) -> str:
    """Lock the database until it is closed, and return whose verdicts it holds."""
    database.executescript("""
        PRAGMA locking_mode = EXCLUSIVE;
        BEGIN EXCLUSIVE;
        CREATE TABLE IF NOT EXISTS owner (checksums TEXT);
        CREATE TABLE IF NOT EXISTS verdicts (key BLOB, score, p_value, is_ood, nearest_class);
        CREATE TEMP TABLE earlier AS SELECT * FROM verdicts;
        CREATE INDEX temp.earlier_keys ON earlier (key);
        COMMIT;
    """)
    with database:
        database.execute("INSERT INTO owner SELECT ? WHERE NOT EXISTS (SELECT * FROM owner)", [owner])
    return str(database.execute("SELECT checksums FROM owner").fetchone()[0])
