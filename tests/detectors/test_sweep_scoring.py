"""float32 and the pruning of classes, against plain float64."""

import numpy as np
import pytest

import reference
from farfield.detectors import sweep
from farfield.detectors.gaussians import Scorer, fit_gaussians
from farfield.detectors.sweep import SweepScorer, pruning
from farfield.detectors.sweep.float32 import RowTile
from farfield.geometry import Moments, radial_map
from farfield.geometry.devices import NUMPY, Device

BETAS = np.arange(-2, 3.01, 0.5)
MANY_ROWS = 10**9  # to come, which makes float32 and any preparation worth while


def fitted(train, labels, betas=BETAS):
    return [fit_gaussians(Moments.of(radial_map(train, beta), labels), beta) for beta in betas]


def force_pruning(scorer, sample, size):
    """Prune with this many basis vectors, whatever it costs."""
    fits = list(scorer.rounded.values())
    frame = pruning.Frame(fits, RowTile(sample, scorer.origin), NUMPY)
    scorer.pruner = pruning.Pruner(fits, frame, np.linalg.eigh(frame.correlations)[1][:, -size:], NUMPY)
    return scorer.pruner


def test_float32_is_used_where_it_is_safe_and_dropped_where_it_is_not():
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(64, 64)))[0]
    for smallest, safe in ((0.1, True), (1.5e-4, False)):
        rows = generator.normal(size=(3000, 64)) * np.geomspace(1, smallest, 64) @ rotation
        scorer = SweepScorer(fitted(rows, None, [0]), rows[:96], MANY_ROWS)
        assert bool(scorer.rounded) == safe
        expected = reference.scores(rows, np.zeros(3000), rows[:300], 0)
        assert reference.worst_error(scorer(rows[:300])[0].scores(), expected) < 1e-4


@pytest.mark.parametrize("kind", reference.KINDS)
def test_a_misleading_sample_costs_no_accuracy(kind, monkeypatch):
    train, labels, queries = reference.features(kind, 1500, classes=30)
    queries = np.r_[queries, queries[:3] * np.float32([[0], [1e-12], [1e12]])]
    fits = fitted(train, labels)
    monkeypatch.setattr(sweep, "_MIN_ACCURATE", 0)
    sample = np.random.default_rng(0).normal(size=(9, 24)) * 50
    scorer = SweepScorer(fits, sample, MANY_ROWS)
    assert len(scorer.rounded) == len(fits)
    force_pruning(scorer, sample, 2)
    for fit, distances in zip(fits, scorer(queries), strict=True):
        assert reference.worst_error(distances.scores(), Scorer(fit)(queries).scores()) < 1e-4


@pytest.mark.parametrize("size", [1, 3, len(BETAS)])
@pytest.mark.parametrize("kind", reference.KINDS)
def test_no_class_is_closer_than_its_ceiling(kind, size, monkeypatch):
    train, labels, queries = reference.features(kind, 3000, classes=60)
    fits = fitted(train, labels)
    monkeypatch.setattr(sweep, "_MIN_ACCURATE", 0)
    scorer = SweepScorer(fits, queries, MANY_ROWS)
    pruner = force_pruning(scorer, queries, size)
    tile = RowTile(queries, scorer.origin)
    projected = pruner.project(tile)
    for index, (fit, distances) in enumerate(zip(fits, scorer(queries), strict=True)):
        lengths = tile.set_beta(fit.beta)
        whitened = (radial_map(queries, fit.beta) - fit.mean) @ fit.within_factor
        closeness = whitened @ fit.centres.T - np.square(fit.centres).sum(1) / 2
        assert (pruner.ceilings(index, tile, projected) * lengths[:, None] >= closeness).all()
        np.testing.assert_array_equal(distances.nearest, closeness.argmax(1))


def test_pruning_is_chosen_where_it_pays_and_spares_most_products(monkeypatch):
    train, labels, queries = reference.features("relu", 24_000, width=192, classes=600)
    fits = fitted(train, labels)
    assert SweepScorer(fits[:2], queries, MANY_ROWS).pruner is None
    scorer = SweepScorer(fits, queries, MANY_ROWS, Device(threads=3))
    assert scorer.pruner

    measured_all = []
    nearest_centres = pruning.nearest_centres
    monkeypatch.setattr(
        pruning,
        "nearest_centres",
        lambda rows, *rest: measured_all.extend(rows) or nearest_centres(rows, *rest),
    )
    for fit, distances in zip(fits, scorer(queries), strict=True):
        exact = Scorer(fit)(queries)
        np.testing.assert_array_equal(distances.nearest, exact.nearest)
        assert reference.worst_error(distances.scores(), exact.scores()) < 1e-4
    assert len(measured_all) < 0.3 * len(fits) * len(queries)
