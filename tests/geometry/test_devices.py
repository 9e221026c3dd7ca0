"""The same code on torch's arrays gives NumPy's results."""

import numpy as np
import pytest
import torch
from gpu_stand_in import strict_torch
from scipy.spatial.distance import cdist

import reference
from farfield.detectors import Directions
from farfield.detectors.gaussians import fit_gaussians, shrinkage_intensity
from farfield.detectors.registry import RIVALS
from farfield.detectors.rivals import make_rival
from farfield.detectors.sweep import SweepScorer
from farfield.geometry import Moments, dimension_metrics, spectra
from farfield.geometry.devices import Device, fetch
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.products import gram, inverse_root, times_lower
from farfield.geometry.sweep import map_moments

TORCH = Device("cpu")
BETAS = [-2, -1, -0.5, 0, 0.5, 1, 2, 3]


@pytest.fixture(autouse=True)
def traffic():
    with strict_torch() as traffic:
        yield traffic


def test_the_stand_in_refuses_what_a_gpu_would(traffic):
    tensor = TORCH.put(np.ones(3))
    assert traffic.sent == 24
    for mistake in (lambda: tensor + np.ones(3), lambda: np.sqrt(tensor), lambda: torch.zeros(3)):
        with pytest.raises(AssertionError):
            mistake()


@pytest.mark.parametrize("device", [Device(), TORCH], ids=["numpy", "torch"])
@pytest.mark.parametrize("width", [1, 96, 97, 413])
def test_block_products_equal_plain_ones(device, width):
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(width, width)))[0]
    rows = generator.normal(size=(900, width)) * np.geomspace(1, 2e-4, width) @ rotation
    sent = device.put(rows)
    matrix = gram([sent[:500], sent[500:]], like=sent[0])
    np.testing.assert_allclose(fetch(matrix), rows.T @ rows, atol=1e-11)
    root = inverse_root(matrix)
    assert not np.triu(fetch(root), 1).any()
    whitened = fetch(times_lower(sent, root))
    np.testing.assert_allclose(whitened, rows @ fetch(root), atol=1e-11)
    np.testing.assert_allclose(whitened.T @ whitened, np.eye(width), atol=1e-7)
    assert inverse_root(-matrix) is None


@pytest.mark.parametrize(("kind", "count"), [*((kind, 5000) for kind in reference.KINDS), ("relu", 60)])
def test_the_sweep(kind, count):
    train, labels, queries = reference.features(kind, count)
    train[30] *= kind != "sparse"  # a zero row
    blocks = [(TORCH.put(train[part]), labels[part]) for part in (slice(0, 40), slice(40, None))]

    def fit(index, moments):
        intensity = shrinkage_intensity("auto", moments, BETAS[index], lambda: blocks)
        return fit_gaussians(moments, BETAS[index], intensity)

    fits, _ = map_moments(fit, lambda: blocks, BETAS, (5, 24), TORCH)
    assert isinstance(fits[0].centres, torch.Tensor)
    distances = SweepScorer(fits, queries, len(queries), TORCH)(queries)
    for beta, tolerance in ((-2, 1e-4), (0, 1e-6), (1, 1e-6), (3, 1e-4)):
        expected = reference.scores(train, labels, queries, beta)
        assert reference.worst_error(distances[BETAS.index(beta)].scores(), expected) < tolerance


@pytest.mark.parametrize("kind", ["relu", "layernorm"])
def test_spectra_and_directions(kind):
    train, labels, queries = reference.features(kind, 300)
    on_host = Moments.of(train, labels)
    on_device = Moments.of_block(train.astype(float), labels, 5, TORCH)
    for matrix, values in spectra(on_host).items():
        np.testing.assert_allclose(spectra(on_device)[matrix], values, rtol=1e-9)
    expected = Directions(on_host).analyse(queries)
    contributions = Directions(on_device).analyse(TORCH.put(queries))
    np.testing.assert_allclose(contributions.scores, expected.scores, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(contributions.terms, expected.terms, rtol=1e-7)


def test_neighbours_and_dimension():
    rows, _, queries = reference.features("far", 400)
    distances, indices = map(
        fetch, nearest_in_blocks(TORCH.put(queries), map(TORCH.put, np.split(rows, 8)), 7)
    )
    np.testing.assert_allclose(distances, np.sort(cdist(queries, rows), 1)[:, :7], rtol=1e-12)
    np.testing.assert_allclose(np.take_along_axis(cdist(queries, rows), indices, 1), distances, rtol=1e-12)
    with_copies = np.r_[rows, np.nextafter(rows[:20], np.float32(0))]
    assert dimension_metrics(with_copies, device=TORCH) == pytest.approx(dimension_metrics(rows))


@pytest.mark.parametrize("name", RIVALS)
def test_rivals(name, traffic):
    train, labels, queries = reference.features("relu", 2000)
    centres = Moments.of(train, labels).means
    head = centres, -np.square(centres).sum(1) / 2
    expected = make_rival(name, {}, head).fit(train, labels).score_samples(queries)

    rival = make_rival(name, {}, head)
    blocks = [(TORCH.put(part), TORCH.put(part @ head[0].T + head[1])) for part in np.split(train, 2)]
    scorer = rival.restore(rival.learn(lambda: blocks, labels), train).scorer_on(TORCH)
    sent, before = TORCH.put(queries), traffic.sent
    np.testing.assert_allclose(scorer(sent, None), expected, rtol=1e-8, atol=1e-10)
    assert traffic.sent == before
