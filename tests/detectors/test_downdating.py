"""Taking rows out of a fit gives the moments of the others, or declines."""

import numpy as np
import pytest

from farfield.detectors.downdating import moments_without
from farfield.detectors.gaussians import fit_gaussians
from farfield.geometry import Moments

Y = np.arange(900) % 5
X = np.random.default_rng(0).normal(size=(900, 12)) * np.geomspace(1, 1e-3, 12) + 3 * np.eye(12)[Y] + 10


def without(rows, removed, shrinkage=0.0):
    whole = Moments.of(rows, Y)
    fit = fit_gaussians(whole, 0.0, shrinkage)
    return moments_without(fit, whole.counts, Moments.of_block(rows[removed], Y[removed], 5))


def test_the_moments_are_those_of_the_other_rows():
    removed = [0, 5, 10, 1, 77]
    found, expected = without(X, removed), Moments.of(np.delete(X, removed, 0), np.delete(Y, removed))
    np.testing.assert_array_equal(found.counts, expected.counts)
    np.testing.assert_allclose(found.means, expected.means, rtol=1e-12)
    np.testing.assert_allclose(found.scatter, expected.scatter, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("case", ["shrunk", "singular", "a direction of its own", "most of a class"])
def test_it_declines_what_it_cannot_do_accurately(case):
    rows = X.copy()
    if case == "singular":
        rows[:, 11] = 1
    elif case == "a direction of its own":
        rows[0, 11] += 1
    removed = list(range(0, 500, 5)) if case == "most of a class" else [0]
    assert without(rows, removed, 0.1 if case == "shrunk" else 0.0) is None
