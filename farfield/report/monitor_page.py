"""A monitor's page: its batches over time, and the most unusual images of each."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from farfield._utils.names import TRAIN
from farfield.features.data.listing import Listing
from farfield.query.training_images import TrainImages
from farfield.report.drawing import COLOURS, INK, NotebookFigure, distinct, rendered, styled, with_legend
from farfield.report.rendering import Tile, listing_at_hand, svg_url, tiles, write_page
from farfield.writing import Destination

if TYPE_CHECKING:
    from farfield.monitoring.history import Monitoring, TestedBatch

_IMAGES_PER_BATCH = 4
_MAX_PICTURED = 60  # batches whose most unusual images are shown
_MAX_PLOTTED = 200  # batches in the figures
_MAX_EXPANDED = 3  # alarms whose images are visible without a click

_WIDE, _NARROW = 9.6, 4.0  # inches
_CLASS_COLOURS = (*COLOURS, "#9ad0c2", "#8b4a2b", "#f0e442", "#1b3a57")
_GREY = "#bbbbbb"


@dataclass(frozen=True)
class _Unusual:
    """One of a batch's lowest-scoring images, with the nearest train image if that is known."""

    image: Tile
    score: float
    is_ood: bool
    nearest: Tile | None = None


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
    wanted = [*newest_first[: _MAX_PICTURED // 2], *alarms, *newest_first]
    pictured = list(dict.fromkeys(batch.batch for batch in wanted))[:_MAX_PICTURED]
    lowest = {name: result.stored[name].verdicts.nsmallest(_IMAGES_PER_BATCH, "score") for name in pictured}
    unusual = {name: _unusual(rows, listings.get(name)) for name, rows in lowest.items()}
    train_listing = listing_at_hand(train.results, TRAIN) if train and pictures else None
    if train:
        unusual |= _with_nearest(unusual, lowest, result, train, train_listing)

    drawn = dataclasses.replace(result, batches=result.batches[-_MAX_PLOTTED:])
    has_images = any(batch.images for batch in drawn.batches)
    header, *rows = result.rows
    write_page(
        "monitor.html",
        destination,
        pictures=pictures,
        result=result,
        batches=[(batch, f"batch-{number}") for number, batch in enumerate(newest_first)],
        alarms=alarms,
        opened=_names(alarms[:_MAX_EXPANDED]) | _names(newest_first[:1]),
        header=header,
        rows=rows[::-1],
        drawn=len(drawn.batches),
        rates=_figure_urls(flag_rates, drawn) if has_images else None,
        mix=_figure_urls(class_mix, drawn) if any(batch.classes for batch in drawn.batches) else None,
        unusual=unusual,
        train=train,
        has_train_pictures=train_listing is not None,
    )


def _names(batches: Sequence[TestedBatch]) -> set[str]:
    return {batch.batch for batch in batches}


def _figure_urls(draw: Callable[..., Figure], result: Monitoring) -> list[str]:
    """Draw a figure for a wide screen and for a narrow one, and return both as data URLs."""
    return [svg_url(rendered(draw(result, narrow=narrow), "svg")) for narrow in (False, True)]


def _unusual(verdicts: pd.DataFrame, listing: Listing | None) -> list[_Unusual]:
    """Pair each of these verdicts with its image's thumbnail."""
    pictures = tiles(verdicts.rename(columns={"nearest_class": "label"}), listing)
    return list(map(_Unusual, pictures, verdicts["score"], verdicts["is_ood"]))


def _with_nearest(
    unusual: Mapping[str, list[_Unusual]],
    lowest: Mapping[str, pd.DataFrame],
    result: Monitoring,
    train: TrainImages,
    listing: Listing | None,
) -> dict[str, list[_Unusual]]:
    """Add the nearest train image to each unusual image, in one pass over the train rows."""
    store, rows = result.history.store, {}
    for name, verdicts in lowest.items():
        if (embedding := result.stored[name].rows) and store.has(embedding.key):
            rows[name] = embedding.load(store).values.take(verdicts.index.to_numpy())
    if not rows:
        return {}
    nearest = iter(tiles(train.nearest(np.concatenate(list(rows.values()))), listing))
    return {
        name: [dataclasses.replace(case, nearest=next(nearest)) for case in unusual[name]] for name in rows
    }


@styled
def flag_rates(result: Monitoring, *, narrow: bool = False) -> Figure:
    """Plot each batch's share of flagged images, with the usual range at its size and the alarm's limit."""
    figure, axes = _batch_axes(result, "flagged", narrow)
    table = result.table()
    images = table["images"].where(table["images"] > 0).to_numpy(float)
    ranges = {size: result.test.usual_range(size) for size in set(table["images"])}
    low, high = np.array([ranges[size] for size in table["images"]]).T / images
    edges = np.arange(len(table) + 1) - 0.5
    axes.stairs(high, edges, baseline=low, fill=True, color="#d5e8f5", label="95% of ID batches")
    limits = table["alarm_from"].to_numpy(float) / images
    axes.stairs(limits, edges, baseline=None, color=COLOURS[1], linestyle="--", label="alarm from")

    rates, size = table["flagged"].to_numpy() / images, 3 if narrow and len(table) > 30 else 5
    tested = ~table["too_small"].to_numpy()
    alarm = table["alarm"].to_numpy()
    axes.plot(np.where(tested, rates, np.nan), color=INK, linewidth=0.6)
    kinds = (
        ("no alarm", tested & ~alarm, "o", COLOURS[0]),
        ("alarm", alarm, "^", COLOURS[1]),
        ("too small", ~tested & (images > 0), "x", "#777777"),
    )
    for label, chosen, marker, colour in kinds:
        if chosen.any():
            points = np.flatnonzero(chosen), rates[chosen]
            axes.plot(*points, marker, color=colour, markersize=size, label=label, clip_on=False, zorder=3)
    # A tiny batch has a band and a limit near 100%, which must not flatten all the others.
    typical_limit = np.nanmedian(limits) if tested.any() else 1.0
    axes.set_ylim(0, min(1.0, 1.25 * max(np.nan_to_num(rates).max(), typical_limit)))
    return with_legend(figure)


@styled
def class_mix(result: Monitoring, *, narrow: bool = False) -> Figure:
    """Plot each batch's images by their nearest class. If there are many, the rarer share one colour."""
    figure, axes = _batch_axes(result, "share of images", narrow)
    totals = sum((Counter(batch.classes) for batch in result.batches), Counter[str]())
    commonest = {name for name, _ in totals.most_common(len(_CLASS_COLOURS))}
    names = sorted(commonest)
    images = np.array([max(1, batch.images) for batch in result.batches])
    places, below = np.arange(len(images)), np.zeros(len(images))
    for name, label, colour in zip(names, distinct(names, 20), _CLASS_COLOURS, strict=False):
        shares = np.array([batch.classes.get(name, 0) for batch in result.batches]) / images
        axes.bar(places, shares, 0.9, below, color=colour, label=label)
        below = below + shares
    if others := len(totals) - len(names):
        whole = np.array([batch.images > 0 for batch in result.batches])
        axes.bar(places, whole - below, 0.9, below, color=_GREY, label=f"{others:,} more")
    axes.set_ylim(0, 1)
    return with_legend(figure)


def _batch_axes(result: Monitoring, measure: str, narrow: bool) -> tuple[Figure, Axes]:
    """Create axes with a position for each batch. Label as many as fit, and always the last."""
    figure = NotebookFigure((_NARROW if narrow else _WIDE, 3.2), layout="constrained")
    axes = figure.subplots()
    count, max_ticks = len(result.batches), 5 if narrow else 12
    places = list(range(count - 1, -1, -math.ceil(count / max_ticks)))
    labels = distinct([result.batches[place].batch for place in places], 20)
    if count <= max_ticks // 2:
        axes.set_xticks(places, labels)
    else:
        axes.set_xticks(places, labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, count - 0.5)
    axes.grid(False, axis="x")
    axes.set_ylabel(measure)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, axes
