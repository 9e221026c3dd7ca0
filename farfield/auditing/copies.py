"""Near copies: rows that lie far closer together than neighbours usually do.

A pair's `distance` is its cosine distance as a share of the usual one to a tenth neighbour. Where there are
pixels, it is then multiplied by how unlike the two pictures' edges are.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from farfield._utils.arrays import Array, spans, squared_norms
from farfield.auditing.rows import Sketch, rows_by_code
from farfield.geometry.devices import in_threads
from farfield.geometry.neighbours import nearest_in_blocks

COPY_DISTANCE = 0.2
"""A pair under this distance is a near copy."""
NEIGHBOURS = 3
THUMBNAIL_SIDE = 32

_MAX_EXACT_PAIRS = 2 * 10**8
_CELL_ROWS, _CELLS_SEARCHED = 2000, 3
_TILE_ENTRIES, _TILE_ROWS = 1 << 22, 256
_SCALE_QUERIES, _SCALE_RANK = 256, 10
_CHANCE = 1e-5  # of an ordinary neighbour passing for a copy
_GROUP_DISTANCE = 0.5


def nearest_rows(queries: Array, reference: Array | None, threads: int = 1) -> tuple[Array, Array]:
    """Find the squared distances and the numbers (M, 3) of each query's nearest reference rows.

    Without a `reference`, each query gets its nearest other queries. A missing neighbour has the number -1.
    In large sets, k-means cuts the rows into cells, and a query searches its three nearest.
    """
    rows = queries if reference is None else reference
    centres = _cell_centres(len(queries), len(rows), rows[_sample(len(rows))])
    return _nearest_in_cells(queries, reference, centres, threads)


def nearest_in_stream(queries: Array, reference: Sketch, threads: int = 1) -> tuple[Array, Array, float]:
    """Compute `nearest_rows` and the reference's `usual_square`, with a block of it in memory at a time."""
    sample = reference.take(_sample(reference.rows))
    centres = _cell_centres(len(queries), reference.rows, sample)
    found, scales = [], []
    for span, block in reference.large_blocks():
        squares, numbers = _nearest_in_cells(queries, block, centres, threads)
        found.append((squares, np.where(numbers >= 0, numbers + span.start, -1)))
        scales.append(_neighbour_squares(sample, block))
    squares, numbers = (np.hstack(parts) for parts in zip(*found, strict=True))
    best = np.argsort(squares, axis=1, kind="stable")[:, :NEIGHBOURS]
    unit = _unit(np.sort(np.hstack(scales), axis=1))
    return np.take_along_axis(squares, best, 1), np.take_along_axis(numbers, best, 1), unit


def _cell_count(rows: int) -> int:
    return max(_CELLS_SEARCHED, rows // _CELL_ROWS)


def _sample(rows: int) -> Array:
    """Draw the numbers of enough rows, in a seeded random order, to place the cells and measure the unit."""
    return np.random.default_rng(0).permutation(rows)[: max(_SCALE_QUERIES, 50 * _cell_count(rows))]


def _cell_centres(queries: int, rows: int, sample: Array) -> Array | None:
    """Place the cells for a search of this size by its `_sample`. A small search is exact, and gets None."""
    if queries * rows <= _MAX_EXACT_PAIRS:
        return None
    from sklearn.cluster import KMeans

    means = KMeans(_cell_count(rows), init="random", n_init=1, max_iter=5, random_state=0)
    return np.asarray(means.fit(sample[: 50 * _cell_count(rows)]).cluster_centers_)


def _nearest_in_cells(
    queries: Array, reference: Array | None, centres: Array | None, threads: int
) -> tuple[Array, Array]:
    rows = queries if reference is None else reference
    if centres is None:
        cells = [(np.arange(len(queries)), np.zeros(len(queries), int), np.arange(len(rows)))]
    else:
        cells = list(_cells(queries, rows, centres, threads))
    gaps: Array = np.full((len(queries), _CELLS_SEARCHED, NEIGHBOURS), np.inf, np.float32)
    numbers: Array = np.full(gaps.shape, -1, np.int32)

    def search(cell: tuple[Array, Array, Array]) -> None:
        asking, slots, members = cell
        own = members if reference is None else None
        found_gaps, found = _smallest_gaps(queries, asking, rows[members], NEIGHBOURS, own)
        gaps[asking, slots], numbers[asking, slots] = found_gaps, members[found]

    in_threads(search, cells, threads)
    gaps, numbers = gaps.reshape(len(queries), -1), numbers.reshape(len(queries), -1)
    best = np.argsort(gaps, axis=1, kind="stable")[:, :NEIGHBOURS]
    numbers = np.where(
        np.isfinite(np.take_along_axis(gaps, best, 1)), np.take_along_axis(numbers, best, 1), -1
    )
    squares = np.empty(numbers.shape, np.float32)
    for span in spans(len(queries), _TILE_ROWS):  # from differences, so that an exact copy gets exactly 0
        squares[span] = ((rows[numbers[span]] - queries[span, None]) ** 2).sum(2)
    return np.where(numbers >= 0, squares, np.inf), numbers


def _cells(queries: Array, rows: Array, centres: Array, threads: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield for each cell the queries that search it, its rank among each one's cells, and its rows."""
    count = len(centres)

    def nearest_cells(points: Array, cells: int) -> Array:
        parts = np.array_split(np.arange(len(points)), threads)
        found = in_threads(lambda part: _smallest_gaps(points, part, centres, cells)[1], parts, threads)
        return np.concatenate(found)

    searched = nearest_cells(queries, _CELLS_SEARCHED)
    homes = (searched if rows is queries else nearest_cells(rows, 1))[:, 0]
    for searches, members in zip(
        rows_by_code(searched.ravel(), count), rows_by_code(homes, count), strict=True
    ):
        if len(searches) and len(members):
            yield searches // _CELLS_SEARCHED, searches % _CELLS_SEARCHED, members


def _smallest_gaps(
    queries: Array, asking: Array, rows: Array, k: int, numbers: Array | None = None
) -> tuple[Array, Array]:
    """Find the `k` least of |x|^2 / 2 - q.x over the rows x, with their columns, for each query that asks.

    If the rows are queries themselves, `numbers` says which, so that none finds itself.
    """
    half_squares = (squared_norms(rows) / 2).astype(np.float32)
    smallest, columns = np.empty((len(asking), k), np.float32), np.empty((len(asking), k), int)
    for span in spans(len(asking), min(_TILE_ROWS, max(1, _TILE_ENTRIES // len(rows)))):
        gaps = queries[asking[span]] @ rows.T
        np.subtract(half_squares, gaps, out=gaps)
        line = np.arange(len(gaps))
        if numbers is not None:
            places = np.searchsorted(numbers, asking[span]).clip(max=len(rows) - 1)
            itself = numbers[places] == asking[span]
            gaps[line[itself], places[itself]] = np.inf
        for rank in range(k):
            columns[span, rank] = best = gaps.argmin(1)
            smallest[span, rank], gaps[line, best] = gaps[line, best], np.inf
    return smallest, columns


def usual_square(rows: Array) -> float:
    """Measure the unit of a pair's distance: the median squared distance from a row to its tenth neighbour.

    In few dimensions, neighbours come close by chance. The unit then shrinks until they rarely pass for
    copies.
    """
    return _unit(_neighbour_squares(rows[_sample(len(rows))], rows))


def _neighbour_squares(sample: Array, rows: Array) -> Array:
    """Measure the squared distances from the first few of `sample` to their nearest rows, ascending."""
    blocks = (rows[span] for span in spans(len(rows), 1 << 13))
    return np.asarray(nearest_in_blocks(sample[:_SCALE_QUERIES], blocks, _SCALE_RANK + 1)[0] ** 2)


def _unit(squares: Array) -> float:
    rank = min(_SCALE_RANK, squares.shape[1] - 1)
    if rank < 2:
        return 1e-6
    far, near = np.maximum(squares[:, [rank, rank // 2]], 1e-12).T
    # The number of rows within a radius r grows as r^dimension, so this is 2 / dimension.
    exponent = np.median(np.log(far / near)) / np.log(rank / (rank // 2))
    return max(1e-6, float(np.median(far) * min(1, (_CHANCE / rank) ** exponent / COPY_DISTANCE)))


def edge_differences(first: Array, second: Array) -> Array:
    """Compare pairs of thumbnails (n, 32, 32, 3): 1 minus the best correlation of their fine detail.

    Either may be shifted by a pixel. The result is near 0 for a copy, whatever its brightness or contrast.
    """
    from scipy.ndimage import gaussian_filter

    def detail(pictures: Array) -> Array:
        values = pictures.astype(np.float32)
        return np.asarray(values - gaussian_filter(values, (0, 3, 3, 0)))

    def window(details: Array, top: int, left: int) -> Array:
        part = details[:, top : top + THUMBNAIL_SIDE - 2, left : left + THUMBNAIL_SIDE - 2]
        flat = (part - part.mean((1, 2), keepdims=True)).reshape(len(part), -1)
        return np.asarray(flat / np.sqrt((flat**2).sum(1, keepdims=True) + 1))  # a blank frame gives 0

    middle, moved = window(detail(first), 1, 1), detail(second)
    shifts = itertools.product(range(3), repeat=2)
    return np.asarray(1 - np.max([(middle * window(moved, *shift)).sum(1) for shift in shifts], 0))


def group_copies(rows: Array, twins: Array, is_copy: Array, unit: float) -> Array:
    """Number the groups of near copies within one set from 0, the largest first. Other rows get -1.

    `twins` and `is_copy` (N, 3) describe each row's nearest. Every member of a group lies near its first
    row, or is the copy of one that does. So a slow pan of a camera does not become one group.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, slots = np.nonzero(is_copy)
    second = twins[first, slots]
    links = coo_array((np.ones(len(first)), (first, second)), shape=(len(rows), len(rows)))
    components = connected_components(links, directed=False)[1]
    linked = np.union1d(first, second)
    linked = linked[np.argsort(components[linked], kind="stable")]
    leaders = np.full(len(rows), -1)
    for left in np.split(linked, np.flatnonzero(np.diff(components[linked])) + 1):
        while len(left):
            near = squared_norms(rows[left] - rows[left[0]]) <= _GROUP_DISTANCE * unit
            leaders[left[near]], left = left[0], left[~near]
    sizes = np.bincount(leaders[linked], minlength=len(rows))
    for one, other in zip([*first, *second], [*second, *first], strict=True):
        if sizes[leaders[one]] == 1:
            sizes[leaders[one]], leaders[one] = 0, leaders[other]
            sizes[leaders[other]] += 1
    numbers = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.where(leaders >= 0, numbers[leaders], -1)
