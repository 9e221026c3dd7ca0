"""Writing a page as one file that fetches nothing: its template, with figures and thumbnails embedded."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
import pandas as pd

from farfield._utils.hashing import digest_json
from farfield.features.data.listing import Listing
from farfield.features.data.review_files import relative_path
from farfield.features.data.thumbnails import data_url
from farfield.query.pictures import thumbnails
from farfield.writing import Destination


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
    return data_url("svg+xml", svg)


def tiles(rows: pd.DataFrame, listing: Listing | None, *, pictures: bool = True) -> list[Tile]:
    """Make a tile for each row of a table with `path`, `label` and `digest`, and perhaps `file`."""
    sources = thumbnails(listing if pictures else None, list(rows["digest"]))
    fields = rows.reindex(columns=["path", "digest", "label", "file"]).astype(object)
    return [
        Tile(path, digest, label, source, file)
        for (path, digest, label, file), source in zip(
            fields.where(fields.notna(), None).to_numpy(), sources, strict=True
        )
    ]
