"""The images that the recommended detector gets most wrong. They are shown if the data is still there."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from farfield._utils.names import TRAIN, VAL
from farfield.errors import FarfieldError
from farfield.features.data.fingerprints import find_rows
from farfield.features.data.formats import read_dataset
from farfield.features.data.listing import Listing
from farfield.features.data.reading import picture, read_bytes
from farfield.query import Results
from farfield.query.arrays import samples
from farfield.report.detection import Focus

_EACH, _SIDE = 8, 112


@dataclass(frozen=True)
class Thumbnail:
    name: str
    score: float
    accepted: bool
    source: str | None


def worst_cases(results: Results, focus: Focus, *, pictures: bool) -> Iterator[tuple[str, list[Thumbnail]]]:
    """For val its lowest scores, and for each OOD set its highest."""
    for dataset, scores in {VAL: focus.id_scores, **focus.ood_scores}.items():
        rows = np.argsort(scores if dataset == VAL else -scores, kind="stable")[:_EACH]
        paths = samples(results.view, focus.model, dataset)["path"]
        digests = results.view.embedding(focus.model, dataset).digests
        listing = listing_at_hand(results, dataset) if digests and pictures else None
        places = find_rows(digests.take(rows), listing.digests) if digests and listing else [-1] * len(rows)
        yield (
            dataset,
            [
                Thumbnail(
                    paths[row] if isinstance(paths[row], str) else f"row {row}",
                    scores[row],
                    scores[row] >= focus.threshold,
                    encoded(listing, place),
                )
                for row, place in zip(rows, places, strict=True)
            ],
        )


def listing_at_hand(results: Results, dataset: str) -> Listing | None:
    """One set as it lies now. The others are not read, since train may be huge or gone."""
    study = results.definition
    if study is None or (options := {**study.ood, TRAIN: study.train, VAL: study.val}.get(dataset)) is None:
        return None
    options = study.train if options.hold_out and study.train else options
    info = results.view.summary.datasets[dataset]
    try:
        return read_dataset(
            options.model_copy(
                update={
                    "labelled": options.labelled and bool(options.classes or options.limit_per_class),
                    "exif_rotation": info.exif_rotation,
                    "pixel_range": info.pixel_range,
                }
            ),
            needs_labels=False,
        )
    except FarfieldError:
        return None


def encoded(listing: Listing | None, place: int, side: int = 2 * _SIDE) -> str | None:
    """A thumbnail as an address that holds it, if the image can still be read."""
    if listing is None or place < 0:
        return None
    one = listing.take(np.array([place]))
    try:
        image = picture(one, *next(read_bytes(one)))
    except FarfieldError:
        return None
    image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
