"""Mistakes in defining and reading steps that mypy must refuse. `scripts/lint` checks this file.

Strict mypy reports an unused `type: ignore`, so the check fails if one of them is accepted.
"""

import pandas as pd

from farfield.query.view import View
from farfield.steps import fits
from farfield.steps.core.base import RunContext
from farfield.steps.metrics import Metrics
from farfield.steps.scores import Score


def correct(view: View, fit: fits.Fit) -> None:
    print(view.load(fits.Fit).centres, Score(fit=fit.ref, rows=fit.rows, whitening=None), pd.DataFrame)


def wrong_step(view: View) -> None:
    view.load(fits.Fitt, "m")  # type: ignore[attr-defined]
    view.load("fit", "m")  # type: ignore[arg-type]


def wrong_parent(fit: fits.Fit, score: Score, ctx: RunContext) -> None:
    Score(fit=fit.rows, rows=fit.ref, whitening=None)  # type: ignore[arg-type]
    Metrics(id={}, odd={})  # type: ignore[call-arg]
    ctx.load(score.fits)  # type: ignore[attr-defined]


def misspelt_name(view: View, fit: fits.Fit, score: Score, ctx: RunContext) -> None:
    print(fit.shrinkge)  # type: ignore[attr-defined]
    print(view.load(fits.Fit).within_rnak)  # type: ignore[attr-defined]
    print(ctx.load(score.fit).centers)  # type: ignore[attr-defined]
    pd.DataFram()  # type: ignore[attr-defined]
