"""Embeddings that were computed elsewhere: finding out what a set holds, and streaming its rows."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate, pluralise, require_known
from farfield.features.data.array_files import (
    ARRAY_SUFFIXES,
    BARE,
    FileArray,
    OpenZarr,
    is_zarr,
    open_arrays,
    read_label_array,
    read_label_file,
    warn_of_labels_beside,
)
from farfield.features.data.checks import check_spellings
from farfield.features.data.files import local_files, report_parts, require_one_split
from farfield.features.data.fingerprints import cached, content_digest
from farfield.features.data.labels import Labels
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import has_usual_name, is_label_array, natural_order, suggests_labels
from farfield.features.data.options import LABEL_OPTIONS, EmbeddingFile, refuse_options
from farfield.features.data.trees import scan_folder

_CACHE_VERSION = "4"
_BLOCK_BYTES = 4 << 20
_CHECKED_LOGIT_ROWS = 256
_EMBEDDING_NAMES = (
    ("embedding", "embeddings", "emb", "embs", "embeds", "imageembeds", "imageembedding", "imgemb"),
    ("feature", "features", "feat", "feats", "featlist", "x"),
)
_OUTPUT_WORDS = ("logit", "prob", "score", "pred", "softmax")


@dataclass(frozen=True)
class Precomputed:
    """The shape and labels of precomputed embeddings, in the files `parts`.

    `widths` has `embedding`, and `logits` if there are any.

    `array` is the embeddings' name in the files. `row_hashes` tells which rows another set repeats.
    `dropped` numbers the rows of the files that are left out, which the other fields do not count.
    The rows of `appended`, which are parts of other sets, come last and are counted.
    """

    path: str
    content: str
    rows: int
    widths: dict[str, int]
    labels: Labels
    parts: tuple[str, ...]
    array: str
    report: ReadReport
    row_hashes: Array
    dropped: tuple[int, ...] = ()
    appended: tuple["Precomputed", ...] = ()

    @property
    def row_numbers(self) -> Array:
        """Return the number in its own files of each row that is not appended."""
        own = self.rows - sum(part.rows for part in self.appended)
        return np.delete(np.arange(own + len(self.dropped)), list(self.dropped))

    def keep(self, mask: Array) -> "Precomputed":
        """Select the rows of a mask (N,)."""
        assert not self.appended
        return dataclasses.replace(
            self,
            rows=int(mask.sum()),
            labels=Labels.of(self.labels.per_row()[mask]),
            row_hashes=self.row_hashes[mask],
            dropped=tuple(sorted([*self.dropped, *self.row_numbers[~mask].tolist()])),
        )

    def followed_by(self, others: Sequence["Precomputed"]) -> "Precomputed":
        """Append the rows of other sets. Logits are kept if all have them."""
        every = [self, *others]
        return dataclasses.replace(
            self,
            rows=sum(part.rows for part in every),
            widths={
                name: width
                for name, width in self.widths.items()
                if all(part.widths.get(name) == width for part in others)
            },
            labels=Labels.of(np.concatenate([part.labels.per_row() for part in every])),
            row_hashes=np.concatenate([part.row_hashes for part in every]),
            appended=tuple(others),
        )

    def for_workers(self) -> "Precomputed":
        """Drop the labels and hashes of the rows, which importing does not need."""
        return dataclasses.replace(
            self, labels=Labels((), self.labels.codes[:0]), row_hashes=self.row_hashes[:0]
        )


def inspect(file: EmbeddingFile, open_zarr: OpenZarr, *, needs_labels: bool = True) -> Precomputed:
    """Find a set's shapes and labels. Its files are read once, and the result is cached by their digests."""
    if not file.labelled:
        refuse_options(file, LABEL_OPTIONS, "with `labelled: false`")
    parts, of_folder = _find_parts(file.path)
    label_files = local_files(file.labels) if file.labels else []
    parts = [part for part in parts if part not in label_files] or parts
    digests = [content_digest(part) for part in parts]
    # The folder stays out of the key, since arrays that are given to `run` lie in a new one each time.
    names = [Path(name).name for name in (*parts, *label_files)]
    options = file.model_dump(exclude={"path", "labels", "group"})
    key = ["embeddings", names, digests, list(map(content_digest, label_files)), options, needs_labels]
    scan, per_row = cached(
        key, _CACHE_VERSION, lambda: _scan(file, parts, label_files, open_zarr, needs_labels)
    )

    labels = Labels(tuple(scan["classes"]), per_row[1].astype(np.int32))
    report = ReadReport.joined([ReadReport.from_json(scan["report"]), of_folder])
    if file.labelled and not labels.names:
        report = warn_of_labels_beside(parts[0], report)
    report = report.check_labels(labels_are_used=needs_labels and file.labelled)
    content = parts_digest(digests, scan["array"])
    hashes = per_row[0].view(np.uint64)
    return Precomputed(
        file.path, content, len(hashes), scan["widths"], labels, tuple(parts), scan["array"], report, hashes
    )


def parts_digest(digests: Sequence[str], array: str) -> str:
    """Identify a set's rows. For the array `embedding` of one file, that is the file's digest."""
    return digests[0] if len(digests) == 1 and array == BARE else digest_json([digests, array])


def read_blocks(file: Precomputed, matrix: str, size: int, open_zarr: OpenZarr) -> Iterator[Array]:
    """Stream the `embedding` or the `logits` of all parts, in blocks of shape (size, width)."""

    def blocks() -> Iterator[Array]:
        kept = np.ones(len(file.row_numbers) + len(file.dropped), bool)
        kept[list(file.dropped)] = False
        for part in file.parts:
            with open_arrays(part, open_zarr) as arrays:
                for block in arrays[file.array if matrix == "embedding" else matrix].blocks(size):
                    yield block[kept[: len(block)]] if file.dropped else block
                    kept = kept[len(block) :]

    appended = (read_blocks(other, matrix, size, open_zarr) for other in file.appended)
    return _in_blocks_of(size, itertools.chain(blocks(), *appended))


def _in_blocks_of(size: int, blocks: Iterable[Array]) -> Iterator[Array]:
    """Regroup rows into blocks of exactly `size`. The last may be shorter."""
    held: Array | None = None
    for block in blocks:
        held = block if held is None or not len(held) else np.concatenate([held, block])
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if held is not None and len(held):
        yield held


def _find_parts(path: str) -> tuple[list[str], ReadReport]:
    """Return the files that hold a set's rows, in order, and report the others in their folder."""
    parts, report = local_files(path), ReadReport()
    if parts == [path] and Path(path).is_dir() and not is_zarr(path):
        tree = scan_folder(path)
        arrays = [name for name in tree.others if name.lower().endswith(ARRAY_SUFFIXES)]
        names = (
            sorted((name for name in arrays if not suggests_labels(Path(name).name)), key=natural_order)
            or arrays
        )
        if not names:
            raise InputError(
                f"{path} is a folder, but it is no zarr array or group, and has no file that ends in "
                f"{abbreviate(ARRAY_SUFFIXES)}."
            )
        parts = [f"{path}/{name}" for name in names]
        require_one_split(path, parts)
        if len(series := sorted({re.sub(r"[0-9a-f-]{32,}|\d+", "*", name) for name in names})) > 1:
            raise InputError(
                f"{path} holds several series of files: {abbreviate(series)}. Give one of these "
                "patterns as the path."
            )
        report = (
            report.with_left_out(
                "file", sorted({*tree.others, *tree.images} - set(names)), "not a part of the embeddings"
            )
            .with_left_out("file", sorted(tree.hidden), "hidden")
            .with_left_out("link", sorted(tree.broken), "leading to no file or folder", warn=True)
        )
    return parts, report_parts(parts, report)


def _scan(
    file: EmbeddingFile,
    parts: Sequence[str],
    label_files: Sequence[str],
    open_zarr: OpenZarr,
    needs_labels: bool,
) -> tuple[dict[str, Any], Array]:
    """Read every part. Return what the cache keeps, and an array (2, N) of the rows' hashes and classes."""
    hashes, raw_labels, reports = [], [], []
    first: tuple[str, dict[str, int]] | None = None
    for part in parts:
        with open_arrays(part, open_zarr) as arrays:
            name = _embedding_array(part, arrays, file.array)
            matrices = {"embedding": name}
            if "logits" in arrays and name != "logits":
                matrices["logits"] = "logits"
            widths = {kind: _width(part, key, arrays[key], arrays[name]) for kind, key in matrices.items()}
            if (first := first or (name, widths)) != (name, widths):
                raise InputError(
                    f"{part} holds {name!r} with the widths {widths}, but {parts[0]} holds "
                    f"{first[0]!r} with {first[1]}."
                )
            part_hashes, of_rows = _hash_rows(part, name, arrays[name])
            if "logits" in matrices and arrays["logits"].may_lack_chunks:
                _hash_rows(part, "logits", arrays["logits"])
            rows = len(part_hashes)
            if "logits" in matrices and rows:
                _refuse_probabilities(part, next(iter(arrays["logits"].blocks(_CHECKED_LOGIT_ROWS))))
            others = {key: array for key, array in arrays.items() if key not in matrices.values()}
            labels, of_labels = None, ReadReport().with_left_out("array", list(others), "not needed")
            if file.labelled and not label_files:
                candidates = list(filter(is_label_array, others)) if needs_labels else []
                labels, of_labels = read_label_array(part, others, rows, file.label_column, candidates)
        if labels is not None and len(labels) != rows:
            raise InputError(f"{part} has {rows:,} embeddings, but {len(labels):,} labels.")
        hashes.append(part_hashes)
        raw_labels.append(np.full(rows, None) if labels is None else labels)
        reports += [of_rows, of_labels]
    assert first
    report = ReadReport.joined(reports).replace(format=_describe_format(parts, first[0]))
    if label_files:
        raw_labels = [read_label_file(name, file.label_column, open_zarr) for name in label_files]
        report = report.replace(labels_from=abbreviate([Path(name).name for name in label_files], 3))
    raw, row_hashes = np.concatenate(raw_labels), np.concatenate(hashes)
    if len(raw) != len(row_hashes):
        raise InputError(f"{file.path} has {len(row_hashes):,} embeddings, but {len(raw):,} labels.")
    classes = Labels.parse(raw)
    if not file.labels_from:
        report = check_spellings(raw, file.path, report)
    scan = {
        "array": first[0],
        "widths": first[1],
        "classes": classes.names,
        "report": dataclasses.asdict(report),
    }
    return scan, np.stack([row_hashes.view(np.int64), classes.codes])


def _describe_format(parts: Sequence[str], array: str) -> str:
    text = "zarr" if Path(parts[0]).is_dir() else Path(parts[0]).suffix.lower()
    if len(parts) > 1:
        text += f" in {len(parts)} parts"
    return text if array == BARE else f"{text}, array {array!r}"


def _embedding_array(path: str, arrays: Mapping[str, FileArray], asked: str | None) -> str:
    """Name the array that was `asked` for, else `embedding`, else the only matrix that could be one."""
    if asked:
        require_known(f"array in {path}", asked, arrays)
    if asked or BARE in arrays:
        return asked or BARE
    matrices = [
        name
        for name, array in arrays.items()
        if len(array.shape) > 1
        and not is_label_array(name)
        and not any(word in name.lower() for word in _OUTPUT_WORDS)
    ]
    candidates = [name for name in matrices if has_usual_name(name, _EMBEDDING_NAMES)] or matrices
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{path} has several arrays that could be the embeddings: {abbreviate(candidates)}. "
            "Choose one with `array:`."
        )
    raise InputError(
        f"{path} has no array of embeddings, of shape (rows, width). It has: "
        f"{abbreviate(list(arrays)) or 'nothing'}. "
        "In Parquet, one column must hold a list of numbers in each row."
    )


def _width(path: str, name: str, array: FileArray, embedding: FileArray) -> int:
    """Return a matrix's width, after checking that it holds real numbers for each row of `embedding`."""
    array.require_readable()
    rows = next(iter(embedding.shape), 0)
    if len(array.shape) != 2 or array.shape[0] != rows or (rows and not array.shape[1]):
        raise InputError(f"'{name}' in {path} must have the shape ({rows}, width), not {array.shape}.")
    if array.kind not in "fiub":
        raise InputError(f"'{name}' in {path} does not hold real numbers.")
    return array.shape[1]


def _refuse_probabilities(path: str, logits: Array) -> None:
    """Raise `InputError` if logits (n, K) have been through a softmax, a log-softmax or a sigmoid."""
    values = np.asarray(logits, np.float64)
    sums_to_whole = any(np.allclose(values.sum(axis=1), whole, rtol=0.01) for whole in (1, 100))
    is_sigmoid = values.min() < 0.1 and 0.9 < values.max() <= 1
    if values.min() >= 0 and (sums_to_whole or is_sigmoid):
        kind = "probabilities"
    elif values.max() <= 0 and np.allclose(np.exp(values).sum(axis=1), 1, atol=0.01):
        kind = "log-probabilities"
    else:
        return
    raise InputError(
        f"'logits' in {path} holds {kind}, from which `energy` and `max_logit` cannot be computed. Save the "
        "outputs before the softmax, or leave `logits` out and set `linear_probe: true`."
    )


def _hash_rows(path: str, name: str, array: FileArray) -> tuple[Array, ReadReport]:
    """Hash each row, as float32, into 64 bits. Refuse or warn about rows that look unwritten."""
    if array.lacks_chunks:
        raise InputError(f"{path} lacks some chunks of {name!r}, which zarr would read as fill values.")
    rows, width = array.shape
    hashes, blank = np.empty(rows, np.uint64), np.zeros(rows, bool)
    weights = np.random.default_rng(0).integers(0, 2**64, width, np.uint64) | np.uint64(1)
    start = 0
    fill = np.float32(array.fill or 0)
    for block in array.blocks(max(array.chunk_rows, _BLOCK_BYTES // (4 * width or 1), 1)):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(block, np.float32)
        bits, span = values.view(np.uint32), slice(start, start + len(block))
        hashes[span] = (bits ^ (bits >> 16)) @ weights  # the shift fills the low bits of round numbers
        suspects = np.flatnonzero(bits[:, 0] == fill.view(np.uint32))
        blank[start + suspects] = (bits[suspects] == fill.view(np.uint32)).all(axis=1)
        start = span.stop
    if not blank.any():
        return hashes, ReadReport()
    text = (
        f"{pluralise(int(blank.sum()), 'row')} of {name!r} in {Path(path).name} hold "
        f"only {fill:g}, from row {blank.argmax():,}"
    )
    if array.may_lack_chunks and any(blank[span].all() for span in spans(rows, array.chunk_rows)):
        raise InputError(f"{text}. That is zarr's fill value: they were never written.")
    return hashes, ReadReport().with_warning(f"{text}. They may never have been written.")
