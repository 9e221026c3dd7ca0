"""One conformance suite for every detector, and a second opinion on each from pytorch-ood."""

import tracemalloc

import numpy as np
import pytest
import torch
from pytorch_ood import detector as theirs
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from farfield import detectors
from farfield.detectors import rivals
from farfield.detectors.registry import RIVALS
from farfield.detectors.rivals.shaping import quantile_in_blocks
from farfield.errors import InputError
from farfield.evaluation.ood import ood_metrics

generator = np.random.default_rng(0)
CENTRES, Y = np.abs(generator.normal(0, 1.5, (4, 20))), np.arange(400) % 4
CENTRES *= 7 / np.linalg.norm(CENTRES, axis=1, keepdims=True)  # so that HEAD predicts the classes
X = np.abs(CENTRES[Y] + generator.normal(0, 0.4, (400, 20))).astype(np.float32)
ID_ROWS, OOD_ROWS = (
    np.abs(CENTRES[Y[:40]] + generator.normal(0, 0.4, (40, 20))),
    np.abs(generator.normal(0, 0.3, (40, 20))),
)
OOD_ROWS[np.arange(40), np.arange(40) % 20] += 2
QUERIES = np.r_[ID_ROWS, OOD_ROWS].astype(np.float32)
HEAD = 0.3 * (CENTRES - CENTRES.mean(0)), generator.normal(0, 0.1, 4)


class TaughtFewShot(detectors.FewShot):
    def fit(self, X, y=None):
        return super().fit(X, y, outliers=OOD_ROWS[:3])


ALL = {name: detectors.Mahalanobis(name, 0.5) for name in ("md", "rmd", "mmd")} | {
    name: rivals.make_rival(name, {}, HEAD) for name in RIVALS
}
ALL |= {f"few_shot on {base}": TaughtFewShot(base) for base in ("md", "fused")}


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


@pytest.mark.parametrize("name", RIVALS)
def test_a_constant_taken_from_all_logits_keeps_the_ranking(name):
    def scores(shift):
        return rivals.make_rival(name, {}, (HEAD[0], HEAD[1] - shift)).fit(X, Y).score_samples(QUERIES)

    plain = ood_metrics(*np.split(scores(0), 2))["auroc"]
    for shift in (1, 2, 3, 4, 6, 12):
        assert ood_metrics(*np.split(scores(shift), 2))["auroc"] > plain - 0.02, shift
    np.testing.assert_allclose(np.diff(scores(12)), np.diff(scores(100)), atol=1e-7)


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
    whole = clone(ALL[name]).fit(X, Y).score_samples(QUERIES)
    monkeypatch.setattr(rivals.neighbours, "_BANK_BYTES", 8 * 20 * 33)
    monkeypatch.setattr(type(ALL[name]), "block_entries", 1000)
    rival = clone(ALL[name])
    state = rival.learn(lambda: ((part, part @ HEAD[0].T + HEAD[1]) for part in np.array_split(X, 7)), Y)
    np.testing.assert_allclose(clone(rival).fit(X, Y).score_samples(QUERIES), whole, rtol=1e-9)
    np.testing.assert_allclose(rival.restore(state, X).score_samples(QUERIES), whole, rtol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator", [detectors.Mahalanobis("rmd", 0.5), detectors.KNN(k=2), detectors.FewShot()]
)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("name", ["scale", "ash"])
def test_sharpening_refuses_negative_features(name):
    with pytest.raises(InputError, match="non-negative"):
        clone(ALL[name]).fit(X - 1)


@pytest.mark.parametrize("name", [name for name, rival in RIVALS.items() if rival.needs.logits])
def test_no_rival_holds_all_logits_at_once(name, monkeypatch):
    monkeypatch.setattr(type(ALL[name]), "block_entries", 1 << 15)
    weight = np.abs(np.random.default_rng(1).normal(size=(400, 16)))
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    labels = np.arange(8000) % 400
    rows = weight[labels] * np.linspace(1, 2, 8000)[:, None]
    rival = rivals.make_rival(name, {"sample": 0.01} if name == "nnguide" else {}, (weight, np.zeros(400)))
    tracemalloc.start()
    rival.fit(rows, labels).score_samples(rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8000 * 400 * 8 / 4


@pytest.mark.parametrize("name", [name for name, rival in RIVALS.items() if not rival.needs.head])
def test_given_logits_stand_in_for_the_head(name):
    rival = rivals.make_rival(name, {}, None).fit(X, Y, logits=X @ HEAD[0].T + HEAD[1])
    scores = rival.score_samples(QUERIES, logits=QUERIES @ HEAD[0].T + HEAD[1])
    np.testing.assert_allclose(scores, clone(ALL[name]).fit(X, Y).score_samples(QUERIES), rtol=1e-9)


@pytest.mark.parametrize("name", RIVALS)
def test_the_train_mean_and_a_zero_row_get_finite_scores(name):
    rows = [X.mean(0, dtype=float), np.zeros(20)]
    assert np.isfinite(clone(ALL[name]).fit(X, Y).score_samples(rows)).all()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("react", {"percentile": 1}, "share below 1"),
        ("ash", {"percentile": "high"}, "share below 1"),
        ("nnguide", {"sample": 0}, "share above 0"),
        ("neco", {"variance": 90}, "at most 1"),
        ("neco", {"dimensions": 21}, "exceed the width"),
        ("nci", {"alpha": -1}, "at least 0"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        rivals.make_rival(name, arguments, HEAD).fit(X, Y).score_samples(QUERIES)


def test_a_percentile_may_be_a_share_or_a_percentage():
    share, percentage = (detectors.ReAct(HEAD, percentile=value).fit(X) for value in (0.8, 80))
    assert share.state_["ceiling"] == percentage.state_["ceiling"] == pytest.approx(np.percentile(X, 80))


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.77, 0.9, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_quantile_in_blocks_is_numpys(share, dtype):
    normal = np.random.default_rng(2).normal(size=(301, 7))
    for values in (normal, normal.clip(0), normal.round(), normal + 1e6, normal[:3, :1] * 1e9):
        blocks = np.array_split(values.astype(dtype), 3)
        expected = np.quantile(np.concatenate(blocks).astype(float), share)
        assert quantile_in_blocks(blocks.copy, share) == pytest.approx(expected, rel=1e-12)


def test_she_leaves_out_misclassified_rows_and_needs_one_correct_row_a_class():
    rows = np.array([[2.0, 0], [4, 0], [0, 9], [0, 1]])
    she = detectors.SHE((np.eye(2), np.zeros(2)))
    assert she.fit(rows, list("aaab")).score_samples([[1, 0], [0, 5]]).tolist() == [3, 5]
    with pytest.raises(InputError, match="none in class 1"):
        she.fit(rows, list("abaa"))
    with pytest.raises(InputError, match="needs the labels"):
        she.fit(rows)


def test_nnguide_searches_only_its_sample(monkeypatch):
    monkeypatch.setattr(rivals.neighbours, "_BANK_BYTES", 8 * 20 * 9)
    sampled = detectors.NNGuide(HEAD, sample=0.05).fit(X)
    assert len(sampled.state_["searched"]) == 20
    expected = detectors.NNGuide(HEAD).fit(X[sampled.state_["searched"]]).score_samples(QUERIES)
    np.testing.assert_allclose(sampled.score_samples(QUERIES), expected, rtol=1e-9)


@pytest.mark.parametrize(("arguments", "components"), [({}, 0.9), ({"dimensions": 3}, 3)])
def test_neco_equals_its_formula_in_scikit_learn(arguments, components):
    train = X.astype(float)
    train[:, 5] = 0.1  # a constant column
    scaler = StandardScaler().fit(train)
    pca = PCA(components, svd_solver="full").fit(scaler.transform(train))
    standard = scaler.transform(QUERIES.astype(float))
    share = np.linalg.norm(pca.transform(standard), axis=1) / np.linalg.norm(standard, axis=1)
    scores = detectors.NECO(HEAD, **arguments).fit(train).score_samples(QUERIES)
    np.testing.assert_allclose(scores, share * (QUERIES @ HEAD[0].T + HEAD[1]).max(1), rtol=1e-9)


@pytest.mark.parametrize("name", ["md", "rmd", *sorted(set(RIVALS) - {"neco"})])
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
        "react": lambda: (
            theirs.ReAct(same, linear).fit_feature_maps(train, labels).predict_feature_maps(queries)
        ),
        "ash": lambda: theirs.ASH(
            same, lambda maps: linear(maps.flatten(1)), percentile=0.9
        ).predict_feature_maps(queries[..., None, None]),
        "fdbd": lambda: fitted(theirs.fDBD(same, linear)),
        "nci": lambda: fitted(theirs.NCI(same, linear, alpha=1e-4)),
        "she": lambda: fitted(theirs.SHE(same, linear)),
    }[name]()
    ours = detectors.Mahalanobis(name) if name in ("md", "rmd") else clone(ALL[name])
    tolerance = 1e-5 if name in ("react", "ash", "fdbd", "nci", "she") else 2e-3
    scores = ours.fit(X, Y).score_samples(QUERIES)
    np.testing.assert_allclose(scores, -expected.numpy(), rtol=tolerance, atol=tolerance)
