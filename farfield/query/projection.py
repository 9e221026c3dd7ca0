"""A map of the embeddings in two dimensions, from a bounded sample of train, val and the OOD sets."""

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from farfield._utils.names import TRAIN, VAL
from farfield.errors import NotComputedError
from farfield.geometry.radial import radial_map
from farfield.query.arrays import labels_and_paths
from farfield.query.view import View

_MAX_TRAIN, _MAX_VAL, _MAX_OOD = 700, 300, 500  # rows. The OOD sets share theirs
_MIN_ROWS = 5
_PRINCIPAL_AXES = 50


def projection(view: View, model: str) -> pd.DataFrame:
    """Place a seeded sample of rows, at unit length, by t-SNE. See `Results.projection`."""
    view.check_names(model)
    outliers = [name for name in view.summary.datasets_with_role("ood") if view.has_embedding(model, name)]
    limits = {TRAIN: _MAX_TRAIN, VAL: _MAX_VAL} | {
        name: max(1, _MAX_OOD // len(outliers)) for name in outliers
    }
    tables, blocks = [], []
    for dataset, limit in limits.items():
        stored = view.embedding(model, dataset)
        rows = np.sort(np.random.default_rng(0).permutation(stored.rows)[:limit])
        blocks.append(radial_map(stored.values.take(rows), 1.0))
        tables.append(labels_and_paths(view, model, dataset).take(rows).assign(dataset=dataset, sample=rows))
    units = np.concatenate(blocks)
    if units.shape[1] < 2 or len(np.unique(units.round(6), axis=0)) < _MIN_ROWS:
        raise NotComputedError(f"A map needs {_MIN_ROWS} embeddings that differ in direction.")
    reduced = PCA(min(_PRINCIPAL_AXES, *units.shape), random_state=0).fit_transform(units)
    places = TSNE(perplexity=min(30, (len(units) - 1) / 3), max_iter=500, random_state=0).fit_transform(
        reduced
    )
    table = pd.concat(tables, ignore_index=True).assign(x=places[:, 0], y=places[:, 1])
    return table[["dataset", "sample", "label", "path", "x", "y"]]
