"""Stray rows: those far from the train rows of their own class, and of the class that they most resemble.

A few junk images give a covariance a direction, along which all such junk then looks typical. So the fit's
own scores cannot find them, but neighbours can. Near copies count once, or a group of junk would support
itself.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.auditing.rows import Blocks, joined, rows_by_code, sample_of_each_class, unit_blocks, unit_rows

FENCE = 1.4
"""A row is a stray above this score, in interquartile ranges above the third quartile.

That is a little under Tukey's 1.5, since a fit loses less by a real row too few than by junk.
"""

_MIN_ROWS = 20  # fewer give no quartiles to trust
_COPY_RADIUS = 0.45  # of the usual distance to a neighbour
_MIN_STRAY_DISTANCE = 1.1  # of the median, so that a set of very even distances has no strays
_PAIRS, _FAR = 4096, 0.9  # however far apart the classes are, this distance is far
_MAX_CLASS_MEDIAN, _SUSPECT = 0.5, 1.0  # as scores
_MIN_SUPPORT = 4  # neighbours, so that a few kinds of junk do not vouch for each other
_SMALL_CLASS = 20  # distinct rows
_TILE_ROWS = 1024


@dataclass(frozen=True)
class ClassSamples:
    """A sample of each train class without near copies, and the scale of the distances to those samples."""

    members: list[Array]
    means: Array
    copy_radius: float
    quartile: float
    spread: float
    allowances: Array
    """For each class, how much further than others its rows may lie. So no class is a stray as a whole."""

    def scores(self, rows: Array, codes: Array) -> Array:
        """Score rows (n, d) at length 1, of the classes `codes`. A row without a class has the code -1."""
        distances = _distances(rows, codes, self.members, self.means, self.copy_radius, self.quartile)
        allowances = np.where(codes >= 0, self.allowances[codes], 0)
        return np.asarray((distances - allowances - self.quartile) / self.spread)


def stray_scores(train: Blocks, train_codes: Array, blocks: Blocks, codes: Array) -> Array:
    """Score a set's rows against train's, which may be the same set. Above `FENCE` a row is a stray."""
    if len(train_codes) < _MIN_ROWS:
        return np.zeros(len(codes))
    fitted = fit_class_samples(train, train_codes)
    # Each block goes through all classes' samples, so blocks are large.
    large = joined(unit_blocks(blocks), (len(codes), fitted.means.shape[1]))
    return np.concatenate([fitted.scores(block, codes[span]) for span, block in large])


def fit_class_samples(train: Blocks, codes: Array) -> ClassSamples:
    """Sample each class of train, and measure how far its rows usually lie. Classes count from 0."""
    classes = int(codes.max()) + 1
    sampled = sample_of_each_class(codes, max(4096 // classes, int(np.clip(65_536 // classes, 8, 64))))
    rows, codes = unit_rows(train, sampled), codes[sampled]
    by_class = rows_by_code(codes, classes)
    usual = np.concatenate([_kth_distance(rows[own], rows[own], 1e-2) for own in by_class])
    radius = max(1e-2, _COPY_RADIUS * float(np.median(usual)))  # float32 cannot tell less from 0
    distinct = np.zeros(len(rows), bool)
    for own in by_class:
        distinct[own] = ~np.tril(rows[own] @ rows[own].T > 1 - radius**2 / 2, -1).any(1)
    if not distinct.all():
        rows, codes = rows[distinct], codes[distinct]
    # Kinds of junk resemble each other a little, so the second fit leaves out what the first suspects.
    first_scores = _fit(rows, codes, np.ones(len(rows), bool), radius).scores(rows, codes)
    return _fit(rows, codes, first_scores <= _SUSPECT, radius)


def _fit(rows: Array, codes: Array, is_member: Array, radius: float) -> ClassSamples:
    by_class = rows_by_code(codes, int(codes.max()) + 1)
    members = [rows[own[is_member[own]]] for own in by_class]
    means = np.stack([own.mean(0) for own in members])
    distances = _distances(rows, codes, members, means, radius, 0.0)
    low, median, high = np.quantile(distances, [0.25, 0.5, 0.75]).tolist()
    # An odd style of a class lies nearer to it than two random rows lie to each other. Junk does not.
    others = rows[np.random.default_rng(0).permutation(len(rows))[:_PAIRS]]
    between_any = float(np.median(np.linalg.norm(rows[:_PAIRS] - others, axis=1)))
    least = max(_MIN_STRAY_DISTANCE * median, min(between_any, _FAR))
    spread = max(high - low, (least - high) / FENCE, radius / 10)
    medians = np.array([np.median(distances[own[is_member[own]]]) for own in by_class])
    is_small = np.array([len(own) < _SMALL_CLASS for own in members])  # its fourth neighbour is far out
    allowances = np.maximum(0, medians - high - np.where(is_small, 0, _MAX_CLASS_MEDIAN * spread))
    return ClassSamples(members, means, radius, high, spread, allowances)


def _distances(
    rows: Array, codes: Array, members: list[Array], means: Array, radius: float, near_enough: float
) -> Array:
    """Measure each row against its class, and if that is not `near_enough`, against the nearest one too.

    So a row that only has the wrong label is no stray.
    """

    def to_classes(codes: Array) -> Array:
        distances = np.full(len(rows), np.inf)
        for own, chosen in zip(members, rows_by_code(codes, len(members)), strict=True):
            for span in spans(len(chosen), _TILE_ROWS):
                distances[chosen[span]] = _kth_distance(rows[chosen[span]], own, radius)
        return distances

    distances = to_classes(codes)
    far = np.flatnonzero(distances > near_enough)
    # A class of very few rows may be junk itself, so it vouches for no row of another class.
    offsets = (means**2).sum(1) / 2 + [np.inf if len(own) < 2 * _MIN_SUPPORT else 0 for own in members]
    if np.isinf(offsets).all():
        offsets = (means**2).sum(1) / 2
    nearest = np.full(len(rows), -1)
    for span in spans(len(far), _TILE_ROWS):
        closeness = rows[far[span]] @ means.T
        closeness -= offsets
        nearest[far[span]] = closeness.argmax(1)
    return np.minimum(distances, to_classes(np.where(nearest == codes, -1, nearest)))


def _kth_distance(rows: Array, members: Array, radius: float) -> Array:
    """Measure each row's distance to the nearest tenth of `members`, leaving out its own near copies."""
    distances = np.sqrt(np.maximum(0, 2 - 2 * (rows @ members.T)))
    is_copy = distances < radius
    k = min(max(len(members) // 10, min(_MIN_SUPPORT, (len(members) + 1) // 2)), 20)
    kth = np.partition(np.where(is_copy, np.inf, distances), k - 1, axis=1)[:, k - 1]
    return np.where(np.isfinite(kth), kth, distances.max(1))
