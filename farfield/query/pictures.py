"""Pictures of a run's samples. A query needs no images, so each is None where its file is not at hand."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN, VAL
from farfield.errors import FarfieldError
from farfield.features.data.fingerprints import as_bytes, as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.reader import read_dataset
from farfield.features.data.thumbnails import thumbnails_of
from farfield.query.arrays import labels_and_paths

if TYPE_CHECKING:
    from farfield.query.results import Results


def listing_at_hand(results: "Results", dataset: str) -> Listing | None:
    """List one data set's files as they are now, or return None if they cannot be read.

    The study's other sets are not read, since train may be huge or gone.
    """
    study = results.definition
    if study is None or (options := {**study.ood, TRAIN: study.train, VAL: study.val}.get(dataset)) is None:
        return None
    options = study.train if options.hold_out and study.train else options
    info = results.view.summary.datasets[dataset]
    decoding = {"exif_rotation": info.exif_rotation, "pixel_range": info.pixel_range}
    try:
        return read_dataset(options.model_copy(update=decoding), needs_labels=False)
    except FarfieldError:
        return None


def thumbnails(listing: Listing | None, digests: Sequence[bytes]) -> list[str | None]:
    """Encode images as JPEG data URLs, with None for each that cannot be read.

    Images are found by their digests, so a file that has changed is never shown in place of another.
    """
    urls: list[str | None] = [None] * len(digests)
    if listing:
        for place, row in enumerate(find_rows(as_digests(list(digests)), listing.digests)):
            if row >= 0 and listing.files[row]:  # an image that joined train by a review has no file
                with contextlib.suppress(FarfieldError):
                    (urls[place],) = thumbnails_of(listing.take(np.array([row])))
    return urls


class Album:
    """Shows the samples of one model's sets. Each set's files are listed once, and only if need be."""

    def __init__(self, results: "Results", model: str, *, pictures: bool = True) -> None:
        self._results, self._model, self._pictures = results, model, pictures
        self._listings: dict[str, Listing | None] = {}

    def samples(self, dataset: str, rows: Array) -> pd.DataFrame:
        """Tabulate the `label`, the `name` and the thumbnail (`source`) of some rows of a set."""
        view = self._results.view
        table = labels_and_paths(view, self._model, dataset).take(rows)
        names = [path or f"row {row}" for row, path in table["path"].items()]
        sources: list[str | None] = [None] * len(rows)
        if len(rows) and self._pictures and (digests := view.embedding(self._model, dataset).digests):
            if dataset not in self._listings:
                self._listings[dataset] = listing_at_hand(self._results, dataset)
            sources = thumbnails(self._listings[dataset], as_bytes(digests.take(rows)))
        return pd.DataFrame({"label": list(table["label"]), "name": names, "source": sources}, dtype=object)
