"""Finding out what a set of precomputed embeddings holds, and streaming its rows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.files import read_text
from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.accounting import Account
from farfield.features.data.fingerprints import remembered_for
from farfield.features.data.listing import Labels, label_text
from farfield.features.data.npy import label_arrays_beside, label_names
from farfield.features.data.parts import local_files
from farfield.features.data.precomputed.choosing import check_label_chunks, embedding_array, label_array
from farfield.features.data.precomputed.column import BARE, Column
from farfield.features.data.precomputed.files import EmbeddingFile, content_digest, find_parts
from farfield.features.data.precomputed.formats import OpenZarr, in_blocks_of, open_columns

_SCAN_VERSION = "1"
_BLOCK_BYTES = 4 << 20
_HASHED_COLUMNS = 64


@dataclass(frozen=True)
class Precomputed:
    """What a set's `parts` hold. `widths` has `embedding`, and `logits` if there are any.

    `array` is the embeddings' name in the files. `row_hashes` tells which rows another set repeats.
    """

    path: str
    content: str
    rows: int
    widths: dict[str, int]
    labels: Labels
    parts: tuple[str, ...]
    array: str
    account: Account
    row_hashes: Array

    def for_workers(self) -> "Precomputed":
        """A copy without the values for each row, which importing does not need."""
        return dataclasses.replace(
            self, labels=Labels((), self.labels.codes[:0]), row_hashes=self.row_hashes[:0]
        )


def inspect(file: EmbeddingFile, open_zarr: OpenZarr, *, needs_labels: bool = True) -> Precomputed:
    """A set's shapes and labels. Its files are read once, and the answer is remembered by their digests."""
    parts, of_folder = find_parts(file.path)
    label_files = local_files(file.labels) if file.labels and file.labelled else []
    parts = [part for part in parts if part not in label_files] or parts
    digests = [content_digest(part) for part in parts]
    # The folder stays out of the question, since arrays that are given to `run` lie in a new one each time.
    names = [Path(name).name for name in (*parts, *label_files)]
    options = file.model_dump(exclude={"path", "labels", "group"})
    question = ["embeddings", names, digests, list(map(content_digest, label_files)), options, needs_labels]
    scan, per_row = remembered_for(
        question, _SCAN_VERSION, lambda: _scan(file, parts, label_files, open_zarr, needs_labels)
    )

    labels = Labels(tuple(scan["classes"]), per_row[1].astype(np.int32))
    account = Account.joined([Account.from_json(scan["account"]), of_folder])
    if file.labelled and not labels.names and (beside := label_arrays_beside(parts[0])):
        account = account.doubting(
            f"The rows have no labels, but {abbreviate(beside, 3)} beside them may. Name it with `labels:`."
        )
    account = account.settled(labels_are_used=needs_labels and file.labelled)
    content = parts_digest(digests, scan["array"])
    hashes = per_row[0].view(np.uint64)
    return Precomputed(
        file.path, content, len(hashes), scan["widths"], labels, tuple(parts), scan["array"], account, hashes
    )


def parts_digest(digests: Sequence[str], array: str) -> str:
    """The identity of the rows. For `embedding` in one file, it is that file's digest."""
    return digests[0] if len(digests) == 1 and array == BARE else digest_json([digests, array])


def read_blocks(file: Precomputed, matrix: str, size: int, open_zarr: OpenZarr) -> Iterator[Array]:
    """The `embedding` or the `logits` of all parts, in blocks of `size` rows."""

    def blocks() -> Iterator[Array]:
        for part in file.parts:
            with open_columns(part, open_zarr) as columns:
                yield from columns[file.array if matrix == "embedding" else matrix].blocks(size)

    return in_blocks_of(size, blocks())


def _scan(
    file: EmbeddingFile,
    parts: Sequence[str],
    label_files: Sequence[str],
    open_zarr: OpenZarr,
    needs_labels: bool,
) -> tuple[dict[str, Any], Array]:
    """Read every part. The array has each row's hash, and below it each row's class."""
    hashes, labels, accounts = [], [], []
    first: tuple[str, dict[str, int]] | None = None
    for part in parts:
        with open_columns(part, open_zarr) as columns:
            array = embedding_array(part, columns, file.array)
            matrices = {"embedding": array} | (
                {"logits": "logits"} if "logits" in columns and array != "logits" else {}
            )
            widths = {
                matrix: _width(part, name, columns[name], columns[array]) for matrix, name in matrices.items()
            }
            if (first := first or (array, widths)) != (array, widths):
                raise InputError(
                    f"{part} holds {array!r} with the widths {widths}, but {parts[0]} holds "
                    f"{first[0]!r} with {first[1]}."
                )
            part_hashes, account = _hash_rows(part, array, columns[array])
            if "logits" in matrices and columns["logits"].may_lack_chunks:
                _hash_rows(part, "logits", columns["logits"])
            others = {name: column for name, column in columns.items() if name not in matrices.values()}
            if file.labelled and not label_files:
                part_labels, of_labels = _labels_within(part, others, len(part_hashes), file, needs_labels)
            else:
                part_labels, of_labels = (
                    np.full(len(part_hashes), None),
                    Account().leaving_out("array", list(others), "not needed"),
                )
        kind = "zarr" if Path(part).is_dir() else Path(part).suffix.lower()
        described = (
            f"{kind}{f' in {len(parts)} parts' * (len(parts) > 1)}{f', array {array!r}' * (array != BARE)}"
        )
        hashes.append(part_hashes)
        labels.append(part_labels)
        accounts += [account.replace(format=described), of_labels]
    assert first
    account, row_hashes = Account.joined(accounts), np.concatenate(hashes)
    if label_files:
        labels = [_labels_in_file(name, open_zarr) for name in label_files]
        account = account.replace(labels_from=abbreviate([Path(name).name for name in label_files], 3))
    classes = Labels.of(np.concatenate(labels))
    if len(classes.codes) != len(row_hashes):
        raise InputError(
            f"{file.path} has {len(row_hashes):,} embeddings, but {len(classes.codes):,} labels."
        )
    scan = {
        "array": first[0],
        "widths": first[1],
        "classes": classes.names,
        "account": dataclasses.asdict(account),
    }
    return scan, np.stack([row_hashes.view(np.int64), classes.codes])


def _width(path: str, name: str, column: Column, embedding: Column) -> int:
    if not column.shape and column.kind == "O":
        column.whole()  # it raises the reason why it cannot be read
    rows = next(iter(embedding.shape), 0)
    if len(column.shape) != 2 or column.shape[0] != rows or (rows and not column.shape[1]):
        raise InputError(f"'{name}' in {path} must have the shape ({rows}, width), not {column.shape}.")
    if column.kind not in "fiub":
        raise InputError(f"'{name}' in {path} does not hold real numbers.")
    return column.shape[1]


def _hash_rows(path: str, name: str, column: Column) -> tuple[Array, Account]:
    """A 64-bit hash of each row in float32. Rows that look unwritten are refused or noted."""
    if column.lacks_chunks:
        raise InputError(f"{path} lacks some chunks of {name!r}, which zarr would read as fill values.")
    rows, width = column.shape
    hashes, blank = np.empty(rows, np.uint64), np.zeros(rows, bool)
    stride, start = max(1, width // _HASHED_COLUMNS), 0
    weights = np.random.default_rng(0).integers(
        0, 2**64, len(range(0, width, stride)), np.uint64
    ) | np.uint64(1)
    fill = np.float32(column.fill or 0)
    for block in column.blocks(max(column.chunk_rows, _BLOCK_BYTES // (4 * width or 1), 1)):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(block, np.float32)
        bits, span = values.view(np.uint32), slice(start, start + len(block))
        # The sum sees every column, and the weights see the order of some.
        hashes[span] = bits[:, ::stride] @ weights + bits.sum(axis=1, dtype=np.uint32)
        suspects = np.flatnonzero(bits[:, 0] == fill.view(np.uint32))
        blank[start + suspects] = (bits[suspects] == fill.view(np.uint32)).all(axis=1)
        start = span.stop
    if not blank.any():
        return hashes, Account()
    text = (
        f"{pluralise(int(blank.sum()), 'row')} of {name!r} in {Path(path).name} hold "
        f"only {fill:g}, from row {blank.argmax():,}"
    )
    if column.may_lack_chunks and any(blank[span].all() for span in spans(rows, column.chunk_rows)):
        raise InputError(f"{text}. That is zarr's fill value: they were never written.")
    return hashes, Account().assuming(f"{text}. They may never have been written.")


def _labels_within(
    path: str, others: Mapping[str, Column], rows: int, file: EmbeddingFile, needs_labels: bool
) -> tuple[Array, Account]:
    """Each row's label, from among the file's `others`, and an account of the rest."""
    name = label_array(path, others, file.label_column, needs_labels=needs_labels)
    account = Account().leaving_out("array", [other for other in others if other != name], "not needed")
    if name is None:
        if possible := [
            other for other, column in others.items() if column.shape in ((rows,), (rows, 1), ())
        ]:
            account = account.doubting(
                f"The rows have no labels. If one of {abbreviate(possible)} holds them, name it with "
                "`label_column:`."
            )
        return np.full(rows, None), account
    values = others[name].whole()
    labels = label_names(values, path).per_row()
    if len(labels) != rows:
        raise InputError(f"{path} has {rows:,} embeddings, but {len(labels):,} labels.")
    doubts = check_label_chunks(path, name, others[name], values).doubts
    return labels, account.replace(labels_from=f"the array {name!r}", doubts=doubts)


def _labels_in_file(path: str, open_zarr: OpenZarr) -> Array:
    if path.lower().endswith((".txt", ".csv")):
        lines = read_text(path, max_bytes=1 << 30).strip().split("\n")
        if wrong := next(
            (
                number
                for number, line in enumerate(lines, 1)
                if not line.strip() or (path.lower().endswith(".csv") and "," in line)
            ),
            None,
        ):
            raise InputError(f"{path}, line {wrong}: expected one label on each line, without a header.")
        return Labels.of([label_text(line.strip()) for line in lines]).per_row()
    with open_columns(path, open_zarr) as columns:
        name = (
            next(iter(columns)) if len(columns) == 1 else label_array(path, columns, None, needs_labels=True)
        )
        if name is None:
            raise InputError(
                f"{path} has no array named 'label'. It has: {abbreviate(list(columns)) or 'nothing'}."
            )
        values = columns[name].whole()
        check_label_chunks(path, name, columns[name], values).settled(labels_are_used=True)
        return label_names(values, path).per_row()
