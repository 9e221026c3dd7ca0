"""The rows nearest to some samples, new images or embeddings. A notebook shows their pictures."""

import functools
import html
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.features.data.thumbnails import thumbnail
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map
from farfield.query.arrays import labels_and_paths, locate_samples, text_columns
from farfield.query.pictures import Album

if TYPE_CHECKING:
    from farfield.features.extraction.given_images import ImageLike
    from farfield.query.results import Results

_MAX_QUERIES_SHOWN = _MAX_NEIGHBOURS_SHOWN = 12


@dataclass(frozen=True)
class Queries:
    """What to find the neighbours of."""

    rows: Array
    names: list[Any]
    """Each query as it was given, or else its place among the others."""
    is_single: bool
    pictures: Callable[[Album], list[str | None]]
    """Returns the thumbnails of the first queries."""


class NeighbourTable(pd.DataFrame):
    """A table that a notebook shows below its pictures. Tables that are made from it are plain ones."""

    _gallery: Callable[[], str] | None = None

    def _repr_html_(self) -> str:
        table: str = pd.DataFrame(self)._repr_html_() or ""  # type: ignore[operator]
        return f"{self._gallery() if self._gallery else ''}{table}"


def of_samples(results: "Results", model: str, dataset: str, samples: Any) -> Queries:
    """Read the embeddings of one sample or several, by their numbers or paths."""
    stored, index = results.view.embedding(model, dataset), results.view.index(model, dataset)
    samples = np.asarray(samples).tolist() if hasattr(samples, "__array__") else samples
    is_single = isinstance(samples, str) or not isinstance(samples, Iterable)
    names: list[Any] = [samples] if is_single else list(samples)
    rows = np.zeros(len(names), np.int64)
    paths = [place for place, name in enumerate(names) if not hasattr(name, "__index__")]
    if paths:
        wanted = [names[place] for place in paths]
        rows[paths] = locate_samples("path", wanted, text_columns(stored, index), dataset)
    for place, name in enumerate(names):
        if hasattr(name, "__index__"):
            if isinstance(name, bool) or not 0 <= operator.index(name) < stored.rows:
                raise InputError(f"{dataset} has the samples 0 to {stored.rows - 1}, not {name}.")
            rows[place] = name

    def pictures(album: Album) -> list[str | None]:
        return list(album.samples(dataset, rows[:_MAX_QUERIES_SHOWN])["source"])

    return Queries(stored.values.take(rows), names, is_single, pictures)


def of_embeddings(embeddings: ArrayLike) -> Queries:
    """Take one embedding (d,) or (1, d), or several (N, d)."""
    rows = as_rows(np.atleast_2d(embeddings), "The embedding")
    return Queries(rows, list(range(len(rows))), len(rows) == 1, lambda _: [])


def of_images(
    results: "Results", model: str, images: "ImageLike | Iterable[ImageLike]", device: str
) -> Queries:
    """Embed one new image or several, as the study's own were."""
    from farfield.features.extraction.given_images import as_images, as_picture, path_of
    from farfield.query.networks import backbone_of

    if (backbone := backbone_of(results, model, with_inner_layer=False)) is None:
        raise InputError(f"{model} came as precomputed embeddings, so there is no network for images.")
    if not (given := list(as_images(images))):
        raise InputError("Give at least one query.")
    pictures = [as_picture(image, backbone.decoding) for image in given]
    (embedded,) = backbone.embed([pictures], backbone.extractor(backbone.load(), device), parallel=False)
    if embedded.unreadable:
        raise next(iter(embedded.unreadable.values()))
    names = [path_of(image) or place for place, image in enumerate(given)]
    shown: list[str | None] = [thumbnail(picture.open(None)) for picture in pictures[:_MAX_QUERIES_SHOWN]]
    return Queries(embedded.layers[0], names, given[0] is images, lambda _: shown)


def neighbours(
    results: "Results", model: str, queries: Queries, among: str, k: int, beta: float
) -> pd.DataFrame:
    """Find each query's `k` nearest rows of a set, after the radial map at `beta`."""
    stored = results.view.embedding(model, among)
    if not len(queries.rows):
        raise InputError("Give at least one query.")
    if (width := queries.rows.shape[1]) != stored.width or k < 1:
        raise InputError(
            f"Give embeddings of width {stored.width} and a k of at least 1, not {width} and {k}."
        )
    distances, rows = nearest_in_blocks(
        radial_map(queries.rows, beta), (radial_map(block, beta) for _, block in stored.blocks()), k
    )
    found = labels_and_paths(results.view, model, among).take(rows.ravel())
    found = found.rename_axis("sample").reset_index().assign(distance=distances.ravel())
    if not queries.is_single:
        found.insert(0, "query", [name for name in queries.names for _ in range(rows.shape[1])])
    table = NeighbourTable(found)
    table._gallery = functools.partial(_gallery, Album(results, model), queries, among, rows, distances)
    return table


def _gallery(album: Album, queries: Queries, among: str, rows: Array, distances: Array) -> str:
    """Lay out a line of pictures for each query. Return nothing if the images are not at hand."""
    rows = rows[:_MAX_QUERIES_SHOWN, :_MAX_NEIGHBOURS_SHOWN]
    found = album.samples(among, rows.ravel())
    if found["source"].isna().all():
        return ""
    own = dict(enumerate(queries.pictures(album)))

    def figures(query: int) -> Iterator[str]:
        yield _figure(own.get(query), "query", queries.names[query])
        nearest = found[query * rows.shape[1] : (query + 1) * rows.shape[1]]
        for (_, name, source), distance in zip(nearest.to_numpy(), distances[query], strict=False):
            yield _figure(source, f"{distance:.3g}", name)

    style = "display: flex; flex-wrap: wrap; gap: 6px; margin-bottom: 10px"
    lines = (f'<div style="{style}">{"".join(figures(query))}</div>' for query in range(len(rows)))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</div>'  # so that $ stays a dollar


def _figure(source: str | None, title: str, name: object) -> str:
    size = "width: 104px; height: 104px; object-fit: contain"
    image = f'<img src="{source}" alt="" style="{size}">' if source else ""
    style = "width: 104px; font-size: 11px; line-height: 1.25; overflow-wrap: anywhere"
    return f'<div style="{style}">{image}<strong>{title}</strong><br>{html.escape(str(name))}</div>'
