"""Writing a page as one file that fetches nothing: its template, with figures and thumbnails embedded."""

import base64
import functools
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
import numpy as np
import pandas as pd

from farfield._utils.hashing import digest_json
from farfield._utils.names import TRAIN, VAL
from farfield.errors import FarfieldError
from farfield.features.data.decoding import picture, read_bytes
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.reader import read_dataset
from farfield.features.data.review_files import relative_path
from farfield.query import Results
from farfield.writing import Destination

_TILE_SIDE = 128  # pixels


@dataclass(frozen=True)
class Tile:
    """One image on a page, which the macro `tile` draws. `source` is a data URL, or None for no picture."""

    path: str
    digest: bytes | None
    label: str | None
    source: str | None
    file: str | None = None
    """Its path in a reviews file. With one, it can be marked."""


@dataclass(frozen=True)
class Reviewing:
    """What a page needs to let images be marked. The pages of one `store` share their marks."""

    store: str
    classes: Sequence[str]

    @property
    def key(self) -> str:
        """Name the marks in the browser's storage."""
        return f"farfield reviews {digest_json(self.store)[:16]}"


def write_page(
    template: str, destination: Destination, review: Reviewing | None = None, **values: object
) -> None:
    """Write a page that extends `base.html`. Its content policy allows only its own script."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["from_page"] = functools.partial(
        relative_path, folder=str(destination.path.expanduser().parent)
    )
    names = ["sort.js", "review.js"] if review else ["sort.js"]
    script = "\n".join(
        (resources.files(__package__) / "templates" / name).read_text("utf-8") for name in names
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = pages.get_template(template).render(script=script, script_digest=digest, review=review, **values)
    destination.write_bytes(page.encode())


def svg_url(svg: bytes) -> str:
    """Encode a rendered figure as a data URL, for the `src` of an image."""
    return _data_url("svg+xml", svg)


def _data_url(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def listing_at_hand(results: Results, dataset: str) -> Listing | None:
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


def tiles(rows: pd.DataFrame, listing: Listing | None, *, pictures: bool = True) -> list[Tile]:
    """Make a tile for each row of a table with `path`, `label` and `digest`, and perhaps `file`."""
    sources = thumbnails(listing if pictures else None, list(rows["digest"]), _TILE_SIDE)
    fields = rows.reindex(columns=["path", "digest", "label", "file"]).astype(object)
    return [
        Tile(path, digest, label, source, file)
        for (path, digest, label, file), source in zip(
            fields.where(fields.notna(), None).to_numpy(), sources, strict=True
        )
    ]


def thumbnails(listing: Listing | None, digests: Sequence[bytes], side: int) -> list[str | None]:
    """Encode images as JPEG data URLs of at most `side` pixels, with None for each that cannot be read.

    Images are found by their digests, so a file that has changed is never shown in place of another.
    """
    if not listing:
        return [None] * len(digests)
    rows = find_rows(as_digests(list(digests)), listing.digests)
    return [_thumbnail(listing.take(np.array([row])), side) if row >= 0 else None for row in rows]


def _thumbnail(one_image: Listing, side: int) -> str | None:
    if not one_image.files[0]:  # it joined train by a review
        return None
    try:
        image = picture(one_image, *next(read_bytes(one_image)))
    except FarfieldError:
        return None
    image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return _data_url("jpeg", buffer.getvalue())
