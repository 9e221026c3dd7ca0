"""From an export's reference rows and a history's cached rows to the samples that the tests take."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.deploy.detector import Detector
from farfield.evaluation.sequence import MAX_BATCH_IMAGES, Sample
from farfield.features.data.fingerprints import as_digests
from farfield.steps.monitoring import BatchVerdicts


@dataclass(frozen=True)
class Sampler:
    """Makes the samples of one detector."""

    detector: Detector

    @functools.cached_property
    def reference(self) -> Sample | None:
        """Return the export's reference images, if it holds any."""
        if (stored := self.detector.reference) is None:
            return None
        rows, scores = stored
        # The nearest class follows from the embedding alone, so the export holds no inner layer.
        inner = [np.ones((len(rows), width), np.float32) for width in self.detector.widths[1:]]
        classes = self.number_classes(item.nearest_class for item in self.detector.verdicts([rows, *inner]))
        return Sample.of(rows, scores, classes, np.random.default_rng(0).random(len(rows)))

    @functools.cached_property
    def reference_digest(self) -> str:
        stored = self.detector.reference
        return digest_bytes(stored[0].tobytes()).hex() if stored else ""

    def number_classes(self, names: Iterable[object]) -> Array:
        """Number classes from 1 in the order of the card. Images without a class get 0."""
        numbers: dict[object, int] = {
            name: number for number, name in enumerate(self.detector.card.classes, 1)
        }
        return np.array([numbers.get(name, 0) for name in names], int)

    def of_batch(self, stored: BatchVerdicts) -> Sample:
        """Take each image of a batch once. Of a large batch, take those with the lowest digests."""
        distinct = stored.verdicts.drop_duplicates("digest").sort_values("digest")
        sample = self.of_rows(stored, distinct[:MAX_BATCH_IMAGES])
        if len(distinct) == len(sample):
            return sample
        whole = distinct["score"].to_numpy(), self.number_classes(distinct["nearest_class"])
        return replace(sample, whole=whole)

    def of_rows(self, stored: BatchVerdicts, verdicts: pd.DataFrame) -> Sample:
        """Take some rows of a batch's table of verdicts."""
        rows = stored.layers[0].load(stored.artifact.store).values.take(verdicts.index.to_numpy())
        lots = as_digests(list(verdicts["digest"])).view(np.uint64)[:, 1] / 2**64
        return Sample.of(
            rows, verdicts["score"].to_numpy(), self.number_classes(verdicts["nearest_class"]), lots
        )
