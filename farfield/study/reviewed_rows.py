"""Reviews of precomputed embeddings, where `FILE/17` names row 17 of a file, counted from 0."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from farfield._utils.names import REVIEWED, TRAIN
from farfield.features.data.labels import Labels
from farfield.features.data.listing import ReadReport
from farfield.features.data.precomputed import Precomputed
from farfield.features.data.review_files import Review
from farfield.study.reviews import Reviewed, ReviewOutcome
from farfield.study.schema import Study
from farfield.study.sets import EmbeddingSet
from farfield.study.summary import DatasetInfo


def of_images(reviews: Sequence[Review], study: Study) -> list[Review]:
    """Select the reviews that name no file of precomputed embeddings."""
    files = {
        file.path for model in study.models if model.embeddings for file in model.embeddings.files.values()
    }
    return [review for review in reviews if review.path.rpartition("/")[0] not in files]


def find_reviewed_rows(reviews: Sequence[Review], sets: Mapping[str, EmbeddingSet]) -> list[Reviewed]:
    """Identify the rows of one model's sets that are reviewed. No row may have been left out yet."""
    samples = []
    for review in reviews:
        path, _, number = review.path.rpartition("/")
        if names := [name for name, item in sets.items() if item.file.path == path]:
            hashes = sets[names[0]].hashes
            if not (number.isascii() and number.isdigit() and int(number) < len(hashes)):
                raise review.error(f"{path} has the rows 0 to {len(hashes) - 1}, and no row {number!r}.")
            rows = tuple((name, int(number)) for name in names)
            samples.append(Reviewed(review, int(hashes[int(number)]), rows))
    return samples


def with_reviewed_rows(
    sets: Mapping[str, EmbeddingSet], outcome: ReviewOutcome[EmbeddingSet], whole: Mapping[str, EmbeddingSet]
) -> dict[str, EmbeddingSet]:
    """Append to train the rows that join it, and add the set of reviewed outliers.

    `whole` holds the sets as they were read, whose rows the reviews number.
    """
    extended = dict(sets)
    if outcome.joined:
        train = sets[TRAIN]
        extended[TRAIN] = replace(train, file=train.file.followed_by(_select(outcome.joined, whole)))
    if outcome.outliers:
        first, *others = _select(outcome.outliers, whole)
        extended[REVIEWED] = EmbeddingSet(DatasetInfo("learn"), first.followed_by(others))
    return extended


def _select(samples: Sequence[Reviewed], sets: Mapping[str, EmbeddingSet]) -> list[Precomputed]:
    """Select these samples from each set that holds any, under the labels of their reviews."""
    parts = []
    for name, item in sets.items():
        labels = {sample.rows[0][1]: sample.review.label for sample in samples if sample.rows[0][0] == name}
        if labels:
            kept = item.file.keep(np.isin(np.arange(item.file.rows), list(labels)))
            given = Labels.of([labels[row] for row in sorted(labels)])
            parts.append(replace(kept, labels=given, report=ReadReport("reviewed rows")))
    return parts
