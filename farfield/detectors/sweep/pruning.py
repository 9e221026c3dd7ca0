"""Finding the nearest class at many betas, without a product with every centre at each.

A row's closeness to class k is y'm_k - |m_k|^2 / 2, and the nearest class has the largest. In the terms of
`float32`, its costly part is the product of u with the vector g_k = S W m_k, where W is the beta's factor.

Each g_k moves smoothly with beta, so a few basis vectors for each class nearly span its values at all betas.
One product with each basis then gives every beta's closeness, but for the product of u with a remainder e_k.
That is at most |u| |e_k| (Cauchy and Schwarz), which is tightest in coordinates that whiten u. So each class
has a ceiling on its closeness. Classes are measured in order of ceiling until no ceiling beats the best so
far, which gives the same class as measuring all. Rows with many contenders do measure all.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.gaussians import nearest_centres
from farfield.detectors.sweep.float32 import Float32Fit, RowTile, Whitened, rounding_error
from farfield.geometry.devices import Device, smallest_columns
from farfield.geometry.products import invert_lower_in_place, times_lower

_SAMPLED_CLASSES = 256
# Costs, in multiplications of a large float32 product.
_CEILING_COST = 30  # for each row, class and beta
_BASIS_COST = 6  # the same, for each basis vector
_TRY_COST = 40  # for each coordinate of a class that is measured alone


def _tries(classes: int) -> int:
    """Return how many classes to try one by one for a row, before measuring them all."""
    return int(np.clip(classes // 128, 8, 64))


@dataclass(frozen=True)
class Projected:
    """A tile's `products` (basis, n, K) with the basis vectors, and the `norms` (n,) of its whitened u."""

    products: Array
    norms: Array


class Pruner:
    """Finds nearest classes at the betas of `fits`, from a ceiling (upper bound) on each one's closeness.

    `mixing` (betas, basis) has orthonormal columns, which make the basis from the betas' vectors and back.
    """

    def __init__(self, fits: Sequence[Float32Fit], frame: "Frame", mixing: Array, device: Device) -> None:
        self._fits = fits
        self._whitening = frame.whitening
        self._mixing = (mixing * frame.sizes[:, None]).astype(np.float32)
        classes, width = fits[0].centres.shape
        self._basis = np.empty((mixing.shape[1], classes, width), np.float32)
        # What multiplies |u|, 1 - 1/a, |1 - 1/a| and 1/a in each ceiling.
        self._terms = np.empty((len(fits), 4, classes), np.float32)
        self._longest = [float(np.sqrt(2 * fit.half_squares.max())) for fit in fits]
        device.map(
            lambda span: self._add_classes(span, frame, mixing.astype(np.float32)),
            device.split_rows(classes, 768),
        )

    def _add_classes(self, span: slice, frame: "Frame", mixing: Array) -> None:
        """Compute these classes' basis vectors, and the terms of their ceilings at every beta."""
        vectors = frame.vectors(span)
        rounding = 4 * rounding_error(vectors.shape[2])
        overall = np.sqrt(np.vecdot(vectors, vectors).sum(0))
        basis = mixing.T @ vectors.reshape(len(vectors), -1)
        self._basis[:, span] = basis.reshape(-1, *vectors.shape[1:])
        vectors -= (mixing @ basis).reshape(vectors.shape)
        remainders = np.sqrt(np.vecdot(vectors, vectors)) + rounding * overall
        for index, fit in enumerate(self._fits):
            lengths = np.sqrt(2 * fit.half_squares[span])
            along, constant = fit.within[-2:] @ fit.centres[span].T
            along_error, constant_error = rounding * np.outer(
                np.linalg.norm(fit.within[-2:], axis=1), lengths
            )
            self._terms[index, :, span] = [
                frame.sizes[index] * remainders[index] + rounding * frame.gains[index] * lengths,
                along,
                along_error,
                constant + constant_error - (1 - rounding) * fit.half_squares[span],
            ]

    def project(self, tile: RowTile) -> Projected:
        """Multiply a tile by the basis vectors. The result serves all betas."""
        whitened = times_lower(tile.centred, self._whitening).astype(np.float32)
        return Projected(whitened @ self._basis.mT, np.sqrt(np.vecdot(whitened, whitened)))

    def ceilings(self, index: int, tile: RowTile, projected: Projected) -> Array:
        """Bound closeness / a from above, as (n, K). The tile must be set to the beta of `fits[index]`."""
        along, constant = tile.columns[:, -2], tile.columns[:, -1]
        ceilings: Array = np.stack([projected.norms, along, np.abs(along), constant], 1) @ self._terms[index]
        products = projected.products
        ceilings += (self._mixing[index] @ products.reshape(len(products), -1)).reshape(ceilings.shape)
        return ceilings

    def search(self, index: int, tile: RowTile, projected: Projected, whitened: Whitened) -> Array:
        """Find each row's nearest class (n,) at the beta of `fits[index]`."""
        fit = self._fits[index]
        ceilings = self.ceilings(index, tile, projected)
        margins = whitened.errors * self._longest[index]
        nearest = np.zeros(len(ceilings), np.intp)
        best = np.full(len(ceilings), -np.inf)
        undecided = np.arange(len(ceilings))
        tries = _tries(len(fit.centres))
        for attempt in range(tries + 1):
            candidates = ceilings.argmax(1)
            highest = ceilings[np.arange(len(ceilings)), candidates] * whitened.lengths[undecided]
            beaten = highest <= (best - margins)[undecided]
            if beaten.any():
                undecided, candidates, ceilings = undecided[~beaten], candidates[~beaten], ceilings[~beaten]
            if not len(undecided):
                return nearest
            if attempt < tries:
                closeness = (
                    np.vecdot(whitened.rows[undecided], fit.centres[candidates])
                    - fit.half_squares[candidates]
                )
                better = closeness > best[undecided]
                best[undecided[better]] = closeness[better]
                nearest[undecided[better]] = candidates[better]
                ceilings[np.arange(len(ceilings)), candidates] = -np.inf
        nearest[undecided] = nearest_centres(whitened.rows[undecided], fit.centres, fit.half_squares)
        return nearest


class Frame:
    """Coordinates that roughly whiten u, and each beta's vectors g_k in those coordinates.

    `sizes` (betas,) is the typical length of g_k, and `correlations` (betas, betas) says how alike the betas'
    vectors are.
    """

    def __init__(self, fits: Sequence[Float32Fit], sample: RowTile, device: Device) -> None:
        self._fits = fits
        # At beta = 1 the rows are the directions themselves. The ridge covers what that fit has cut.
        factor = min(fits, key=lambda fit: abs(fit.beta - 1)).within[:-2].astype(np.float64)
        precision = factor @ factor.T
        ridge = 0.05 * np.square(sample.centred @ factor).sum() / np.square(sample.centred).sum()
        precision[np.diag_indices_from(precision)] += ridge + 1e-12 * np.trace(precision)
        self.whitening = np.linalg.cholesky(precision)
        inverse = invert_lower_in_place(self.whitening.copy())

        def transform(fit: Float32Fit) -> Array:
            """Return the lower-triangular matrix (d, d) that takes m_k to g_k."""
            product: Array = times_lower(inverse, fit.within[:-2].astype(np.float64)).astype(np.float32)
            return product

        self._transforms = device.map(transform, fits)
        self.gains = [float(np.linalg.norm(matrix)) for matrix in self._transforms]
        self.sizes = np.ones(len(fits))
        sampled = self.vectors(slice(0, None, max(1, len(fits[0].centres) // _SAMPLED_CLASSES)))
        flat = sampled.reshape(len(fits), -1).astype(np.float64)
        gram = flat @ flat.T / sampled.shape[1]
        self.sizes = np.sqrt(np.diag(gram))
        self.correlations = gram / np.outer(self.sizes, self.sizes)

    def vectors(self, classes: slice) -> Array:
        """Compute these classes' g_k, each divided by its beta's size, with the shape (betas, classes, d)."""
        count, width = self._fits[0].centres[classes].shape
        vectors = np.empty((len(self._fits), count, width), np.float32)
        for fit, transform, size, out in zip(self._fits, self._transforms, self.sizes, vectors, strict=True):
            centres = fit.centres[classes] * np.float32(1 / size)
            for panel in spans(width, 128):
                np.matmul(centres[:, : panel.stop], transform[panel, : panel.stop].T, out=out[:, panel])
        return vectors


def plan_pruning(fits: Sequence[Float32Fit], sample: RowTile, rows: int, device: Device) -> Pruner | None:
    """Build the pruner of lowest estimated cost for `rows` rows like `sample`, or None if none saves time."""
    classes, width = fits[0].centres.shape
    dense = classes * width  # the cost of measuring all classes, for one row and beta
    preparation = (width**3 * 1.5 + dense * (0.6 * width + 100)) * len(fits) / rows + 1.2 * width**2
    affordable = 0.9 * dense * len(fits) - preparation
    if classes <= _tries(classes) or affordable < 2 * dense + _CEILING_COST * classes * len(fits):
        return None
    if not sample.centred.any() or not all(fit.half_squares.any() for fit in fits):
        return None

    frame = Frame(fits, sample, device)
    values, vectors = np.linalg.eigh(frame.correlations)
    values, vectors = values[::-1].clip(0), vectors[:, ::-1]
    norms = np.linalg.norm(sample.centred @ frame.whitening, axis=1)
    gaps = np.stack(device.map(lambda fit: _gaps(fit, copy.deepcopy(sample)), fits))  # (betas, rows, tries)
    costs = []
    for size in range(1, len(fits)):
        remainders = frame.sizes * np.sqrt(np.square(vectors[:, size:]) @ values[size:])
        contends = gaps < 1.5 * np.outer(remainders, norms)[..., None]
        searches = _TRY_COST * width * contends.sum(2) + dense * contends[..., -1]
        ceilings = (_CEILING_COST + _BASIS_COST * size) * classes
        costs.append(size * dense + (searches + ceilings).mean(1).sum())
    if min(costs) > 0.9 * dense * len(fits) - preparation / 2:  # the frame is paid for already
        return None
    return Pruner(fits, frame, vectors[:, : int(np.argmin(costs)) + 1], device)


def _gaps(fit: Float32Fit, sample: RowTile) -> Array:
    """Measure how far the next nearest classes trail the nearest, in closeness / a, as (n, tries)."""
    lengths = sample.set_beta(fit.beta).astype(np.float32)
    closeness = times_lower(sample.columns, fit.within) @ fit.centres.T
    closeness -= fit.half_squares / lengths[:, None]
    leaders = smallest_columns(-closeness, _tries(len(fit.centres)) + 1)
    best = np.sort(np.take_along_axis(closeness, leaders, 1), axis=1)[:, ::-1]
    gaps: Array = best[:, :1] - best[:, 1:]
    return gaps
