"""Ideas for choosing beta from ID data alone, judged on a finished study: `python -m benchmarks.id_only
STUDY`.

Each idea gives a cost for each variant at one beta, and the beta of least cost is its choice. Every model is
judged twice: on all train rows without shrinkage, and on 60 rows a class with it.
"""

import dataclasses
import sys

import numpy as np
import pandas as pd
from scipy import stats

import farfield
from benchmarks.workload import BETAS
from farfield._utils.arrays import Array, squared_norms
from farfield._utils.names import VARIANTS
from farfield.detectors.gaussians import Gaussians, Scorer, fit_gaussians, shrinkage_intensity
from farfield.detectors.selectors import id_only_beta, tail_spread
from farfield.evaluation.ood import false_positive_rates, ood_metrics
from farfield.geometry.radial import row_norms
from farfield.geometry.sweep import MomentSweep


def _scores(fit: Gaussians, rows: Array) -> Array:
    return Scorer(fit)(rows).scores()


def _confusion(inside: Array, outside: Array) -> Array:
    return np.array([1 - ood_metrics(*pair)["auroc"] for pair in zip(inside, outside, strict=True)])


def norm_correlation(fit: Gaussians, rows: Array) -> Array:
    """How strongly the score still follows the row's norm."""
    norms = stats.rankdata(row_norms(rows))
    ranks = stats.rankdata(_scores(fit, rows), axis=1)
    norms, ranks = norms - norms.mean(), ranks - ranks.mean(1, keepdims=True)
    costs: Array = np.abs(ranks @ norms) / np.sqrt(np.maximum(squared_norms(ranks) * (norms @ norms), 1e-300))
    return costs


def shortest_tail(fit: Gaussians, rows: Array) -> Array:
    """The criterion of `id_only`, without its floor at beta = 1."""
    return tail_spread(_scores(fit, rows))


def blends(fit: Gaussians, rows: Array) -> Array:
    """How hard it is to tell rows from the means of random pairs of them."""
    partners = np.random.default_rng(0).permutation(len(rows))
    return _confusion(_scores(fit, rows), _scores(fit, (rows + rows[partners]) / 2))


def unseen_classes(fit: Gaussians, rows: Array) -> Array:
    """How hard it is to tell rows from those of classes that are hidden, a third at a time."""
    nearest, costs = Scorer(fit)(rows).nearest, []
    for fold in range(3):
        hidden = np.arange(len(fit.centres)) % 3 == fold
        if hidden[nearest].any() and not hidden[nearest].all():
            scores = _scores(dataclasses.replace(fit, centres=fit.centres[~hidden]), rows)
            costs.append(_confusion(scores[:, ~hidden[nearest]], scores[:, hidden[nearest]]))
    return np.mean(costs, 0) if costs else np.zeros(len(VARIANTS))


def likelihood(fit: Gaussians, rows: Array) -> Array:
    """The negative log-likelihood of the rows, with the radial map's Jacobian."""
    md, _, mmd = -_scores(fit, rows).mean(1)
    jacobian = (
        np.log(max(abs(1 - fit.beta), 1e-3)) - fit.beta * rows.shape[1] * np.log(row_norms(rows)).mean()
    )
    within, total = (
        np.log(np.linalg.svd(factor, compute_uv=False)[:rank]).sum()
        for factor, rank in ((fit.within_factor, fit.within_rank), (fit.total_factor, fit.total_rank))
    )
    return np.array([md / 2 - within, md / 2 - within, mmd / 2 - total]) - jacobian


IDEAS = (shortest_tail, unseen_classes, norm_correlation, likelihood, blends)


def judge(train: Array, codes: Array, val: Array, ood: list[Array], shrinkage: str) -> dict[str, float]:
    """The mean FPR of `md` under each way of choosing."""
    sweep = MomentSweep(BETAS, codes.max() + 1)
    sweep.add(train, codes)
    rates, costs, scores = [], [], []
    for beta, moments in zip(BETAS, sweep.results(), strict=True):
        fit = fit_gaussians(
            moments, beta, shrinkage_intensity(shrinkage, moments, beta, lambda: [(train, codes)])
        )
        scores.append(_scores(fit, val))
        rates.append([false_positive_rates(scores[-1][0], _scores(fit, rows)[0])["fpr95"] for rows in ood])
        costs.append([idea(fit, val)[0] for idea in IDEAS])
    by_beta = pd.DataFrame(rates, BETAS)
    chosen = {"beta 1": 1.0, "id_only": id_only_beta(np.stack(scores, 1), BETAS)["md"]}
    chosen |= {idea.__name__: BETAS[best] for idea, best in zip(IDEAS, np.argmin(costs, 0), strict=True)}
    return {name: by_beta.loc[beta].mean() for name, beta in chosen.items()} | {
        "oracle": by_beta.min().mean()
    }


if __name__ == "__main__":
    results, found = farfield.open_store(sys.argv[1]), {}
    for model in sys.argv[2:] or results.models:
        sets = ["train", "val", *results.metrics()["dataset"].unique()]
        train, val, *ood = (results.features(model, name).embedding.values for name in sets)
        labels = pd.Series(results.features(model, "train").label.values)
        codes, few = pd.factorize(labels)[0], (labels.groupby(labels).cumcount() < 60).to_numpy()
        found["no shrinkage", model] = judge(train, codes, val, ood, "none")
        found["shrinkage", model] = judge(train[few], codes[few], val, ood, "auto")
    table = pd.DataFrame(found).T.sort_index()
    print(table.round(3).to_string(), table.groupby(level=0).mean().round(3).to_string(), sep="\n\n")
