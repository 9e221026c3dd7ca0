import json

import numpy as np
import pandas as pd
import pytest

from farfield.detectors import BetaRegressor, beta_targets, choose_betas, id_only_beta
from farfield.detectors.recommendation import Candidate, choose, halves
from farfield.detectors.selectors import fit_regressor, regression_quality
from farfield.evaluation import Threshold

GRID = np.arange(-2, 3.01, 0.25).tolist()


def table(best):
    """Metrics whose FPR is lowest at `best[model, dataset]`."""
    rows = [
        (m, d, "md", beta, 0.9, 0.1 + 0.1 * abs(beta - at)) for (m, d), at in best.items() for beta in GRID
    ]
    return pd.DataFrame(rows, columns=["model", "dataset", "detector", "beta", "auroc", "fpr95"])


@pytest.fixture(scope="module")
def planted():
    generator = np.random.default_rng(0)
    predictors = pd.DataFrame(generator.normal(size=(14, 4)), columns=["cause", "a", "b", "c"]).rename(
        index="m{}".format
    )
    predictors["twin"], predictors["flat"], predictors["undefined"] = predictors["cause"] ** 3, 1.0, np.nan
    predictors["cause"] = predictors["cause"].clip(-2, 2)
    best = {
        (m, d): 0.5 + predictors["cause"][m] + generator.normal(0, 0.1)
        for m in predictors.index
        for d in "xyz"
    }
    return predictors, best


def test_a_planted_relation_is_recovered(planted):
    predictors, best = planted
    quality = regression_quality(choose_betas(table(best), predictors))
    assert list(quality["protocol"]) == ["new_dataset", "new_model"]
    assert (quality["mae"] < 0.25).all() and (quality["r2"] > 0.85).all()
    fitted = fit_regressor(beta_targets(table(best)), predictors, GRID, by="model")
    assert len({"cause", "twin"} & set(fitted.predictors)) == 1 and not {"flat", "undefined"} & set(
        fitted.predictors
    )
    stored = BetaRegressor(**json.loads(json.dumps(vars(fitted))))
    assert stored.predict({"cause": 1.0, "twin": 1.0}) == pytest.approx(1.5, abs=0.25)
    assert stored.predict({"cause": 50.0, "twin": 1e5}) == 3


def test_nothing_leaks_from_the_held_out_set_or_model(planted):
    predictors, best = planted

    def betas(best, rows):
        return choose_betas(table(best), predictors).query(rows)["beta"].tolist()

    other_set = {case: -2 if case[1] == "x" else at for case, at in best.items()}
    unseen = "dataset == 'x' and selector != 'oracle'"
    assert betas(other_set, unseen) == betas(best, unseen)
    assert betas(other_set, "dataset == 'y' and selector == 'regression'") != betas(
        best, "dataset == 'y' and selector == 'regression'"
    )
    other_model = {case: -2 if case[0] == "m3" else at for case, at in best.items()}
    stranger = "model == 'm3' and selector == 'regression_new_model'"
    assert betas(other_model, stranger) == betas(best, stranger)


def test_ties_go_to_auroc_and_then_towards_one():
    flat = table({("m", "x"): 0}).assign(fpr95=0.2)
    assert beta_targets(flat)["beta"].item() == 1
    flat.loc[flat["beta"].isin([-2, 2.5]), "auroc"] = 0.95
    assert beta_targets(flat)["beta"].item() == 2.5
    assert beta_targets(table({("m", "x"): 9}))["on_edge"].item()


def test_transfer_uses_the_other_sets_and_small_studies_skip_the_regression():
    chosen = choose_betas(table({("m", "x"): -1, ("m", "y"): 2}), pd.DataFrame({"a": [1.0]}, ["m"]))
    assert chosen.query("selector == 'transfer'").set_index("dataset")["beta"].to_dict() == {"x": 2, "y": -1}
    assert set(chosen["selector"]) == {"standard", "plus_plus", "transfer", "oracle"}


@pytest.mark.parametrize(("tightest", "expected"), [(2.0, 2.0), (-1.0, 1.0)])
def test_id_only_takes_the_shortest_tail_but_not_below_one(tightest, expected):
    noise = np.random.default_rng(0).normal(size=500)
    distances = np.array([(3 + beta) * np.exp(noise * (0.1 + abs(beta - tightest))) for beta in GRID])
    assert id_only_beta(-np.stack([distances] * 3), GRID) == dict.fromkeys(("md", "rmd", "mmd"), expected)


def test_the_promised_share_is_accepted_over_200_splits_with_the_choice_included():
    """Scores are uniform, so a threshold's true share is known. Among many like candidates, luck chooses."""
    generator, candidates = np.random.default_rng(0), [Candidate("m", "md", beta) for beta in GRID[:12]]
    honest, careless = [], []
    for _ in range(200):
        scores = {candidate: (generator.random(78), generator.random(300) / 4) for candidate in candidates}
        first, second = halves(78)
        chosen = choose(
            candidates, lambda c, s=scores, rows=first: (s[c][0][rows], {"ood": s[c][1]}), "fpr95"
        )
        honest.append(1 - Threshold.calibrate(scores[chosen][0][second]).value)
        careless.append(1 - Threshold.calibrate(scores[chosen][0][first]).value)
    error = np.std(honest) / np.sqrt(200)
    assert abs(np.mean(honest) - 0.95) < 3 * error
    assert np.mean(careless) < 0.95 - 10 * error
