"""A monitor's page: its batches over time, and the most unusual images of each."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from farfield._utils.names import TRAIN
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.query.training_images import TrainImages
from farfield.report.drawing import rendered
from farfield.report.monitor_figures import class_mix, flag_rates
from farfield.report.rendering import write_page
from farfield.report.thumbnails import encoded, listing_at_hand
from farfield.writing import Destination

if TYPE_CHECKING:
    from farfield.monitoring.history import Monitoring, TestedBatch

_EACH = 4  # images of a batch
_SIDE = 128  # pixels
_MOST_PICTURED, _MOST_DRAWN = 60, 200  # batches
_MOST_OPEN = 3


@dataclass(frozen=True)
class _Picture:
    """An image's name and class. `source` is None if its file is not at hand."""

    path: str
    label: str | None
    source: str | None


@dataclass(frozen=True)
class _Unusual:
    image: _Picture
    score: float
    is_ood: bool
    nearest: _Picture | None = None


def write_monitor_page(
    result: Monitoring,
    destination: Destination,
    listings: Mapping[str, Listing],
    train: TrainImages | None,
    *,
    pictures: bool,
) -> None:
    """Write the page. Pictures come from the `listings` of the batches that are still in the folder."""
    listings = listings if pictures else {}
    newest_first = result.batches[::-1]
    alarms = [batch for batch in newest_first if batch.alarm]
    wanted = [*newest_first[: _MOST_PICTURED // 2], *alarms, *newest_first]
    pictured = list(dict.fromkeys(batch.batch for batch in wanted))[:_MOST_PICTURED]
    lowest = {name: result.stored[name].verdicts.nsmallest(_EACH, "score") for name in pictured}
    unusual = {name: _unusual(rows, listings.get(name)) for name, rows in lowest.items()}
    train_listing = listing_at_hand(train.results, TRAIN) if train and pictures else None
    if train:
        unusual |= _with_nearest(unusual, lowest, result, train, train_listing)

    drawn = dataclasses.replace(result, batches=result.batches[-_MOST_DRAWN:])
    has_images = any(batch.images for batch in drawn.batches)
    header, *rows = result.rows
    write_page(
        "monitor.html",
        destination,
        pictures=pictures,
        result=result,
        batches=[(batch, f"batch-{number}") for number, batch in enumerate(newest_first)],
        alarms=alarms,
        opened=_names(alarms[:_MOST_OPEN]) | _names(newest_first[:1]),
        header=header,
        rows=rows[::-1],
        drawn=len(drawn.batches),
        rates=_sources(flag_rates, drawn) if has_images else None,
        mix=_sources(class_mix, drawn) if any(batch.classes for batch in drawn.batches) else None,
        unusual=unusual,
        train=train,
        has_train_pictures=train_listing is not None,
    )


def _names(batches: Sequence[TestedBatch]) -> set[str]:
    return {batch.batch for batch in batches}


def _sources(draw: Callable[..., Figure], result: Monitoring) -> list[str]:
    """The wide and the narrow drawing, as addresses that hold them."""
    drawings = [rendered(draw(result, narrow=narrow), "svg") for narrow in (False, True)]
    return [f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" for svg in drawings]


def _unusual(verdicts: pd.DataFrame, listing: Listing | None) -> list[_Unusual]:
    pictures = _pictures(verdicts.rename(columns={"nearest_class": "label"}), listing)
    return list(map(_Unusual, pictures, verdicts["score"], verdicts["is_ood"]))


def _pictures(rows: pd.DataFrame, listing: Listing | None) -> list[_Picture]:
    """Images are found by their digests, so a file that has changed is never shown for another."""
    places = find_rows(as_digests(list(rows["digest"])), listing.digests) if listing else [-1] * len(rows)
    return [
        _Picture(path, label if isinstance(label, str) else None, encoded(listing, place, _SIDE))
        for path, label, place in zip(rows["path"], rows["label"], places, strict=True)
    ]


def _with_nearest(
    unusual: Mapping[str, list[_Unusual]],
    lowest: Mapping[str, pd.DataFrame],
    result: Monitoring,
    train: TrainImages,
    listing: Listing | None,
) -> dict[str, list[_Unusual]]:
    """Add the nearest train image to each, in one pass over the train rows."""
    store, rows = result.history.store, {}
    for name, verdicts in lowest.items():
        if (embedding := result.stored[name].rows) and store.has(embedding.key):
            rows[name] = embedding.load(store).values.take(verdicts.index.to_numpy())
    if not rows:
        return {}
    nearest = iter(_pictures(train.nearest(np.concatenate(list(rows.values()))), listing))
    return {
        name: [dataclasses.replace(case, nearest=next(nearest)) for case in unusual[name]] for name in rows
    }
