"""Finding the train set of an exported detector in a study's results."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN
from farfield.errors import FarfieldError
from farfield.features.backbone import Backbone
from farfield.features.data.fingerprints import as_bytes
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map
from farfield.query import arrays
from farfield.query.results import Results, open_store
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.study import StudyLike


@dataclass(frozen=True)
class TrainImages:
    """A run that has the train rows of an export's network. `is_origin` if the export was made from it."""

    results: Results
    model: str
    resolved: ResolvedNetwork
    is_origin: bool

    def nearest(self, rows: Array) -> pd.DataFrame:
        """Find the `path`, `label` and `digest` of the train image nearest to each row (N, d), by cosine."""
        view = self.results.view
        train = view.embedding(self.model, TRAIN)
        assert train.digests is not None
        blocks = (radial_map(block, 1.0) for _, block in train.blocks())
        nearest = nearest_in_blocks(radial_map(rows, 1.0), blocks, 1)[1][:, 0]
        distinct, places = np.unique(nearest, return_inverse=True)
        digests = as_bytes(train.digests.take(distinct)[places])
        return arrays.labels_and_paths(view, self.model, TRAIN).take(nearest).assign(digest=digests)


def find_train_images(source: StudyLike, study: str, run: str, backbone: Backbone) -> TrainImages | None:
    """Find the run that an export was made from, or else the latest with the same network and feature."""
    for run_id in (run, None):
        try:
            results = open_store(source, study, run_id)
            for entry, resolved in results.view.each(Resolve):
                alike = resolved.identity == backbone.identity and resolved.feature == backbone.features[0]
                if entry.model and not entry.part and alike:
                    results.view.embedding(entry.model, TRAIN).values[:1]  # a thinned run has lost them
                    return TrainImages(results, entry.model, resolved, is_origin=results.run == run)
        except FarfieldError:
            continue
    return None
