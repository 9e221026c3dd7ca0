"""A monitor's page: what happened, its batches over time, and the most unusual images of each."""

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
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from farfield._utils.names import TRAIN
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.query.pictures import listing_at_hand
from farfield.query.training_images import TrainImages
from farfield.report.drawing import (
    COLOURS,
    GREY,
    INK,
    NotebookFigure,
    distinct,
    rendered,
    styled,
    with_legend,
)
from farfield.report.rendering import Reviewing, Tile, svg_url, tiles, write_page
from farfield.writing import Destination

if TYPE_CHECKING:
    from farfield.monitoring.result import Monitoring, TestedBatch

_IMAGES_PER_BATCH = 4
_MAX_PICTURED = 60  # batches whose most unusual images are shown
_MAX_PLOTTED = 200  # batches in the figures
_MAX_SCORED = 40  # batches whose scores are read, for their figure and for the classes' rates
_MAX_CLASS_ROWS = 100
_MAX_EXPANDED = 3  # alarms whose images are visible without a click

_WIDE, _NARROW = 9.6, 4.0  # inches
_CLASS_COLOURS = (*COLOURS, "#9ad0c2", "#8b4a2b", "#f0e442", "#1b3a57")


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
    train: TrainImages | None,
    *,
    pictures: bool,
) -> None:
    """Write the page. Pictures appear for the images that are still in the folder."""
    newest_first = result.batches[::-1]
    alarms = [batch for batch in newest_first if batch.alarm]
    wanted = [*newest_first[: _MAX_PICTURED // 2], *alarms, *newest_first]
    pictured = list(dict.fromkeys(batch.batch for batch in wanted))[:_MAX_PICTURED]
    lowest = {name: result.stored[name].verdicts.nsmallest(_IMAGES_PER_BATCH, "score") for name in pictured}
    unusual = {name: _unusual(result, rows.assign(batch=name), pictures) for name, rows in lowest.items()}
    train_listing = listing_at_hand(train.results, TRAIN) if train and pictures else None
    if train:
        unusual |= _with_nearest(unusual, lowest, result, train, train_listing)

    drawn = dataclasses.replace(result, batches=result.batches[-_MAX_PLOTTED:])
    has_images = any(batch.images for batch in drawn.batches)
    header, *rows = result.rows
    write_page(
        "monitor.html",
        destination,
        reviewing(result),
        pictures=pictures,
        result=result,
        batches=[(batch, f"batch-{number}") for number, batch in enumerate(newest_first)],
        alarms=alarms,
        events=result.events(),
        opened=_names(alarms[:_MAX_EXPANDED]) | _names(newest_first[:1]),
        header=header,
        rows=rows[::-1],
        drawn=len(drawn.batches),
        rates=_figure_urls(flag_rates, drawn) if has_images else None,
        mix=_figure_urls(class_mix, drawn) if any(batch.classes for batch in drawn.batches) else None,
        scores=_figure_urls(score_ranges, _scored(result)) if has_images else None,
        classes=class_rates(result)[:_MAX_CLASS_ROWS] if has_images else [],
        unusual=unusual,
        train=train,
        has_train_pictures=train_listing is not None,
    )


def _names(batches: Sequence[TestedBatch]) -> set[str]:
    return {batch.batch for batch in batches}


def _figure_urls(draw: Callable[..., Figure], result: Monitoring) -> list[str]:
    """Draw a figure for a wide screen and for a narrow one, and return both as data URLs."""
    return [svg_url(rendered(draw(result, narrow=narrow), "svg")) for narrow in (False, True)]


def _scored(result: Monitoring) -> Monitoring:
    return dataclasses.replace(result, batches=result.batches[-_MAX_SCORED:])


def reviewing(result: Monitoring) -> Reviewing:
    return Reviewing(result.history.store.location, result.classes)


def batch_tiles(result: Monitoring, images: pd.DataFrame, *, pictures: bool) -> list[Tile]:
    """Make a tile for each row of verdicts, with its `batch`. A tile's path starts at `result.folder`."""
    table = images.reset_index(drop=True).rename(columns={"nearest_class": "label"})
    table["path"] = [f"{batch}/{path}" for batch, path in zip(table["batch"], table["path"], strict=True)]
    table["file"] = [valid_text(f"{result.folder}/{path}") for path in table["path"]]
    made = dict(enumerate(tiles(table, None)))
    for name in table["batch"].unique() if pictures else ():
        rows = table[table["batch"] == name]
        for listing in result.at_hand.listings(name):
            made |= {
                row: tile for row, tile in zip(rows.index, tiles(rows, listing), strict=True) if tile.source
            }
    return list(made.values())


def _unusual(result: Monitoring, verdicts: pd.DataFrame, pictures: bool) -> list[_Unusual]:
    """Pair each of these verdicts with its image's thumbnail."""
    images = batch_tiles(result, verdicts, pictures=pictures)
    return list(map(_Unusual, images, verdicts["score"], verdicts["is_ood"]))


def _reference_images(result: Monitoring) -> pd.DataFrame:
    """Tabulate the `nearest_class` and `is_ood` of the export's reference images, if it has any."""
    reference, names = result.sampler.reference, np.array([None, *result.classes], object)
    if reference is None:
        return pd.DataFrame({"nearest_class": [], "is_ood": []})
    is_ood = reference.scores < result.sampler.detector.threshold.value
    return pd.DataFrame({"nearest_class": names[reference.classes], "is_ood": is_ood})


def class_rates(result: Monitoring) -> list[tuple[str, ...]]:
    """Give each class its flag rate without an alarm, in alarms and in the reference, and then its shares.

    The classes with the highest rate in the quiet batches come first.
    """
    batches = [batch for batch in _scored(result).batches if batch.images]
    sides = [_reference_images(result)]
    for alarm in (False, True):
        tables = [result.stored[batch.batch].verdicts for batch in batches if batch.alarm == alarm]
        sides.append(pd.concat(tables) if tables else sides[0][:0])
    counts = [side.groupby("nearest_class")["is_ood"].agg(["size", "sum"]) for side in sides]
    counts = [table.reindex(list(result.classes), fill_value=0) for table in counts]

    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%}" if whole else ""

    rates = (counts[1]["sum"] / counts[1]["size"].clip(lower=1)).sort_values(ascending=False, kind="stable")
    return [
        (
            name,
            *(share(table["sum"][name], table["size"][name]) for table in (*counts[1:], counts[0])),
            *(share(table["size"][name], table["size"].sum()) for table in counts),
        )
        for name in rates.index
    ]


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
        if (layers := result.stored[name].layers) and store.has(layers[0].key):
            rows[name] = layers[0].load(store).values.take(verdicts.index.to_numpy())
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
    axes.stairs(limits, edges, baseline=None, color=COLOURS[1], linestyle="--", label="far too many")

    rates, size = table["flagged"].to_numpy() / images, 3 if narrow and len(table) > 30 else 5
    tested = ~table["too_small"].to_numpy()
    alarm = table["alarm"].to_numpy()
    axes.plot(np.where(tested, rates, np.nan), color=INK, linewidth=0.6)
    kinds = (
        ("no alarm", tested & ~alarm, "o", COLOURS[0]),
        ("alarm", alarm & (images > 0), "^", COLOURS[1]),
        ("too small", ~tested & ~alarm & (images > 0), "x", "#777777"),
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
def score_ranges(result: Monitoring, *, narrow: bool = False) -> Figure:
    """Plot the median and the spread of each batch's scores, over those of the calibration images."""
    figure, axes = _batch_axes(result, "score (lower is more unusual)", narrow)
    axes.yaxis.set_major_formatter(ScalarFormatter())
    threshold, shares = result.sampler.detector.threshold, [0.05, 0.25, 0.5, 0.75, 0.95]
    usual = np.quantile(threshold.scores, shares)
    axes.axhspan(usual[0], usual[4], color="#e9f3fa", label="reference: 90%", zorder=0)
    axes.axhspan(usual[1], usual[3], color="#c9e0f1", label="its middle half", zorder=0)
    axes.axhline(threshold.value, color=COLOURS[1], linestyle="--", linewidth=1, label="threshold")
    for place, batch in enumerate(result.batches):
        scores = result.stored[batch.batch].verdicts["score"].to_numpy()
        if len(scores := scores[np.isfinite(scores)]):
            low, first, median, third, high = np.quantile(scores, shares)
            colour, label = (COLOURS[1], "alarm") if batch.alarm else (COLOURS[0], "no alarm")
            axes.plot([place, place], [low, high], color=colour, linewidth=1)
            axes.plot(
                [place, place],
                [first, third],
                color=colour,
                linewidth=3 if narrow else 5,
                solid_capstyle="butt",
                label=label,
            )
            axes.plot(
                place, median, "o", color="white", markeredgecolor=colour, markersize=4 if narrow else 6
            )
    return with_legend(figure)


@styled
def class_mix(result: Monitoring, *, narrow: bool = False) -> Figure:
    """Plot each batch's images by their nearest class, after the reference's. Rare ones share a colour."""
    figure, axes = _batch_axes(result, "share of images", narrow)
    mixes = [Counter(batch.classes) for batch in result.batches]
    places = np.arange(len(mixes), dtype=float)
    if expected := Counter(_reference_images(result)["nearest_class"].dropna()):
        gap = max(1.5, len(mixes) / (4 if narrow else 12))
        mixes, places = [*mixes, expected], np.append(places, -gap)
        labels = axes.get_xticklabels()
        axes.set_xticks([*axes.get_xticks(), -gap], [*(label.get_text() for label in labels), "expected"])
        for tick in axes.get_xticklabels():
            tick.set(rotation=30, ha="right", rotation_mode="anchor")
        axes.set_xlim(left=-gap - 0.5)
    totals = sum(mixes, Counter[str]())
    commonest = {name for name, _ in totals.most_common(len(_CLASS_COLOURS))}
    names = sorted(commonest)
    images = np.array([max(1, mix.total()) for mix in mixes])
    below = np.zeros(len(images))
    for name, label, colour in zip(names, distinct(names, 20), _CLASS_COLOURS, strict=False):
        shares = np.array([mix[name] for mix in mixes]) / images
        axes.bar(places, shares, 0.9, below, color=colour, label=label)
        below = below + shares
    if others := len(totals) - len(names):
        whole = np.array([mix.total() > 0 for mix in mixes])
        axes.bar(places, whole - below, 0.9, below, color=GREY, label=f"{others:,} more")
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
