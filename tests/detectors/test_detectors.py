"""One conformance suite for every detector, and a second opinion on each from pytorch-ood."""

import numpy as np
import pytest
import torch
from pytorch_ood import detector as theirs
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from farfield import detectors
from farfield.detectors import rivals
from farfield.detectors.registry import RIVALS
from farfield.errors import InputError

generator = np.random.default_rng(0)
CENTRES, Y = np.abs(generator.normal(0, 1.5, (4, 20))), np.arange(400) % 4
X = np.abs(CENTRES[Y] + generator.normal(0, 0.4, (400, 20))).astype(np.float32)
INSIDE, OUTSIDE = (
    np.abs(CENTRES[Y[:40]] + generator.normal(0, 0.4, (40, 20))),
    np.abs(generator.normal(0, 0.3, (40, 20))),
)
OUTSIDE[np.arange(40), np.arange(40) % 20] += 2
QUERIES = np.r_[INSIDE, OUTSIDE].astype(np.float32)
HEAD = 0.3 * (CENTRES - CENTRES.mean(0)), generator.normal(0, 0.1, 4)
ALL = {name: detectors.Mahalanobis(name, 0.5) for name in ("md", "rmd", "mmd")} | {
    name: rivals.make_rival(name, {}, HEAD) for name in RIVALS
}


@pytest.fixture(params=ALL)
def detector(request):
    return clone(ALL[request.param])


def test_a_score_depends_on_its_row_alone(detector):
    scores = detector.fit(X, Y).score_samples(QUERIES)
    assert scores.shape == (80,) and scores.dtype == np.float64
    np.testing.assert_allclose(detector.score_samples(QUERIES[::-3]), scores[::-3], rtol=1e-9)
    np.testing.assert_allclose(detector.score_samples(QUERIES[:1].tolist()), scores[:1], rtol=1e-9)
    np.testing.assert_allclose(
        detector.fit(X[::-1].astype(float), Y[::-1]).score_samples(QUERIES), scores, rtol=1e-6
    )


def test_higher_is_more_in_distribution(detector):
    scores = detector.fit(X, Y).score_samples(QUERIES)
    assert np.median(scores[:40]) > np.median(scores[40:])


def test_input_is_checked_and_left_alone(detector):
    with pytest.raises(NotFittedError):
        detector.score_samples(QUERIES)
    rows = X.astype(float)
    detector.fit(rows, Y).score_samples(rows)
    np.testing.assert_array_equal(rows, X)
    with pytest.raises(ValueError, match="19 features"):
        detector.score_samples(QUERIES[:, 1:])
    rows[7, 2] = np.nan
    with pytest.raises(InputError, match="NaN in row 7"):
        detector.score_samples(rows)


@pytest.mark.parametrize("name", RIVALS)
def test_fitting_in_blocks_equals_fitting_at_once(name, monkeypatch):
    whole = clone(ALL[name]).fit(X).score_samples(QUERIES)
    monkeypatch.setattr(rivals, "_BANK_BYTES", 8 * 20 * 33)
    rival = clone(ALL[name])
    state = rival.learn(lambda: ((part, part @ HEAD[0].T + HEAD[1]) for part in np.array_split(X, 7)))
    np.testing.assert_allclose(rival.restore(state, X).score_samples(QUERIES), whole, rtol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [detectors.Mahalanobis("rmd", 0.5), detectors.KNN(k=2)])
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator)


def test_scale_refuses_negative_features():
    with pytest.raises(InputError, match="non-negative"):
        detectors.SCALE(HEAD).fit(X - 1)


@pytest.mark.parametrize("name", ["md", "rmd", *RIVALS])
def test_pytorch_ood_agrees(name):
    """Their scores are higher for outliers. The factors are explained in docs/migrating.md."""
    linear = torch.nn.Linear(20, 4).requires_grad_(False)
    linear.load_state_dict({"weight": torch.tensor(HEAD[0]), "bias": torch.tensor(HEAD[1])})
    train, labels, queries, same = (
        torch.tensor(X),
        torch.tensor(Y),
        torch.tensor(QUERIES),
        torch.nn.Identity(),
    )

    def fitted(detector):
        return detector.fit_features(train, labels).predict_features(queries)

    expected = {
        "md": lambda: 2 * len(X) * fitted(theirs.Mahalanobis(same)),
        "rmd": lambda: len(X) * fitted(theirs.RMD(same)),
        "msp": lambda: theirs.MaxSoftmax(None).predict_logits(linear(queries)),
        "max_logit": lambda: theirs.MaxLogit(None).predict_logits(linear(queries)),
        "energy": lambda: theirs.EnergyBased(None).predict_logits(linear(queries)),
        "gen": lambda: 4 * theirs.GEN(None).predict_logits(linear(queries)),
        "knn": lambda: fitted(theirs.KNN(same)),
        "vim": lambda: fitted(theirs.ViM(same, 10, linear.weight, linear.bias)),
        "nnguide": lambda: fitted(theirs.NNGuide(same, linear)),
        "scale": lambda: theirs.SCALE(same, lambda maps: linear(maps.flatten(1)), 0.85).predict_feature_maps(
            queries[..., None, None]
        ),
    }[name]()
    ours = detectors.Mahalanobis(name) if name in ("md", "rmd") else clone(ALL[name])
    np.testing.assert_allclose(ours.fit(X, Y).score_samples(QUERIES), -expected.numpy(), rtol=2e-3, atol=2e-3)
