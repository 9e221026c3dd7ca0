"""A row for each image, with every detector's score."""

import contextlib

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import VARIANTS, beta_name
from farfield.errors import NotComputedError, require_known
from farfield.query.view import View
from farfield.steps.scores import Score


def detector_scores(view: View, model: str, dataset: str, detector: str, beta: float) -> Array:
    """One detector's scores of one set. `beta` matters to the Mahalanobis variants alone."""
    from farfield.query.arrays import scores

    if detector in VARIANTS:
        return np.asarray(view.load(Score, model, dataset, beta_name(beta)).score[VARIANTS.index(detector)])
    return scores(view, model, dataset, detector).to_numpy()


def samples(view: View, model: str, dataset: str, beta: float) -> pd.DataFrame:
    require_known("beta", beta_name(beta), map(beta_name, view.summary.betas))
    view.embedding(model, dataset)  # which says why, if the model has no such set
    index = view.index(model, dataset)
    table = pd.DataFrame({"path": None, "label": index.labels.per_row(), "digest": None}, dtype=object)
    if index.samples is not None:
        table = table.assign(path=index.samples["path"], digest=index.samples["digest"].map(bytes.hex))
    if (
        view.entry(Score, model, dataset, beta_name(beta)) is None
    ):  # train, which the detectors were fitted on
        return table.rename_axis("sample")
    scores = {
        row.detector: row.values for row in view.load(Score, model, dataset, beta_name(beta)).by_detector()
    }
    for name in view.summary.detectors:
        with contextlib.suppress(NotComputedError):  # not defined for this model, which the notes say
            scores[name] = detector_scores(view, model, dataset, name, beta)
    return pd.concat([table, pd.DataFrame(scores)], axis=1).rename_axis("sample")
