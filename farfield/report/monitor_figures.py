"""The figures of a monitor's page. Each is drawn for a wide screen or a narrow one."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from farfield.report.drawing import COLOURS, INK, Picture, distinct, styled, with_legend

if TYPE_CHECKING:
    from farfield.monitoring.history import Monitoring

_WIDE, _NARROW = 9.6, 4.0  # inches
_CLASS_COLOURS = (*COLOURS, "#9ad0c2", "#8b4a2b", "#f0e442", "#1b3a57")
_GREY = "#bbbbbb"


@styled
def flag_rates(result: Monitoring, *, narrow: bool = False) -> Figure:
    """Each batch's share of flagged images, with the usual range at its size and the alarm's limit."""
    figure, axes = _by_batch(result, "flagged", narrow)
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
    """Each batch's images by their nearest class. The rarer classes go together if there are many."""
    figure, axes = _by_batch(result, "share of images", narrow)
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


def _by_batch(result: Monitoring, measure: str, narrow: bool) -> tuple[Figure, Axes]:
    """Axes with a place for each batch, and as many of their names as fit, always with the last."""
    figure = Picture((_NARROW if narrow else _WIDE, 3.2), layout="constrained")
    axes = figure.subplots()
    count, most = len(result.batches), 5 if narrow else 12
    places = list(range(count - 1, -1, -math.ceil(count / most)))
    labels = distinct([result.batches[place].batch for place in places], 20)
    if count <= most // 2:
        axes.set_xticks(places, labels)
    else:
        axes.set_xticks(places, labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, count - 0.5)
    axes.grid(False, axis="x")
    axes.set_ylabel(measure)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, axes
