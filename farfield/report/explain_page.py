"""The page of `explain`: a contact sheet for each group of unusual images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from farfield.report.monitor_page import batch_tiles, reviewing
from farfield.report.rendering import write_page
from farfield.writing import Destination

if TYPE_CHECKING:
    from farfield.monitoring.explanation import Explanation

_MAX_TILES = 120, 32  # of a new group, and of any other


def write_explain_page(explanation: Explanation, destination: Destination, *, pictures: bool) -> None:
    """Write the page. Pictures appear for the images that are still in the folder."""
    sheets = []
    for group in explanation.summary:
        images = explanation.groups[explanation.groups["group"] == group.group][
            : _MAX_TILES[not group.is_new]
        ]
        tiles = batch_tiles(explanation.monitoring, images, pictures=pictures)
        sheets.append((group, list(zip(tiles, images["is_ood"], strict=True))))
    write_page(
        "explain.html",
        destination,
        reviewing(explanation.monitoring),
        explanation=explanation,
        result=explanation.monitoring,
        changes=explanation.changes.to_dict("records"),
        sheets=sheets,
        pictures=pictures,
    )
