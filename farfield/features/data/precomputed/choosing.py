"""Telling which of a file's arrays holds the embeddings, and which the labels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError, abbreviate, require_known
from farfield.features.data.accounting import Account
from farfield.features.data.columns import is_among
from farfield.features.data.npy import is_label_array
from farfield.features.data.precomputed.column import BARE, Column

_EMBEDDING_NAMES = (
    ("embedding", "embeddings", "emb", "embs", "embeds", "imageembeds", "imageembedding", "imgemb"),
    ("feature", "features", "feat", "feats", "featlist", "x"),
)
_OUTPUT_WORDS = ("logit", "prob", "score", "pred", "softmax")
_FEWEST_TELLING_ROWS = 8
"""A shorter chunk, such as the last, may hold one class by chance."""


def embedding_array(path: str, columns: Mapping[str, Column], asked: str | None) -> str:
    """The array that was asked for, else `embedding`, else the only matrix that could be one."""
    if asked:
        require_known(f"array in {path}", asked, columns)
    if asked or BARE in columns:
        return asked or BARE
    matrices = [
        name
        for name, column in columns.items()
        if len(column.shape) > 1
        and not is_label_array(name)
        and not any(word in name.lower() for word in _OUTPUT_WORDS)
    ]
    candidates = [name for name in matrices if is_among(name, _EMBEDDING_NAMES)] or matrices
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{path} has several arrays that could be the embeddings: {abbreviate(candidates)}. "
            "Choose one with `array:`."
        )
    raise InputError(
        f"{path} has no array of embeddings, of shape (rows, width). It has: "
        f"{abbreviate(list(columns)) or 'nothing'}. "
        "In Parquet, one column must hold a list of numbers in each row."
    )


def label_array(
    path: str, others: Mapping[str, Column], asked: str | None, *, needs_labels: bool
) -> str | None:
    """The array that was asked for, else `label`, else the only one with a usual name for labels."""
    if asked:
        require_known(f"array in {path}", asked, others)
    if asked or "label" in others:
        return asked or "label"
    candidates = [name for name in others if is_label_array(name)] if needs_labels else []
    if len(candidates) > 1:
        raise InputError(
            f"{path} has the arrays {abbreviate(candidates)}, and any could be the labels. Choose one "
            "with `label_column:`."
        )
    return candidates[0] if candidates else None


def check_label_chunks(path: str, name: str, column: Column, values: Array) -> Account:
    """Judge the chunks of a zarr array of labels that hold only the fill value.

    zarr does not store such a chunk, so one that is lost looks the same. It is believed only if the rows with
    that label form one run, as they do when the rows are sorted by class.
    """
    if not column.chunk_rows or values.ndim != 1:
        return Account()
    is_fill = values == column.fill
    blank = [span for span in spans(len(values), column.chunk_rows) if is_fill[span].all()]
    if not blank or not column.may_lack_chunks:
        return Account()
    text = (
        f"{Path(path).name} stores no values of {name!r} for rows {blank[0].start:,} to {blank[0].stop - 1:,}"
        f"{' and others' * (len(blank) > 1)}, which therefore read as the label {str(column.fill)!r}."
    )
    runs = np.count_nonzero(np.diff(is_fill.astype(int), prepend=0) == 1)
    if runs > 1 and blank[0].stop - blank[0].start >= _FEWEST_TELLING_ROWS:
        remedy = (
            " If that is right, write the array with `write_empty_chunks=True`, "
            "or give the labels with `labels:`."
        )
        return Account().doubting(text + remedy, fatal=True)
    return Account().doubting(f"{text} That is right only if they all belong to that class.")
