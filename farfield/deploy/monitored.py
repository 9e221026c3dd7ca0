"""An exported detector as `monitor` needs it: what identifies it, how it embeds, and its verdicts."""

import functools
from pathlib import Path

import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes, digest_json
from farfield.deploy.detector import Detector
from farfield.errors import InputError
from farfield.features.data.options import ReadingOptions
from farfield.features.networks.options import Feature
from farfield.query.training_images import TrainImages, find_train_images
from farfield.steps.monitoring import ExportedNetwork
from farfield.steps.networks import Backbone
from farfield.study import StudyLike


class MonitoredDetector:
    """Opening one imports no torch, so that a call with no new images is quick."""

    def __init__(self, folder: Path, checkpoint: str | None = None, *, trust_code: bool = False) -> None:
        self._detector = Detector(folder, checkpoint, trust_code=trust_code)
        self.card, self.threshold = self._detector.card, self._detector.threshold
        if self.card.backbone is None:
            raise InputError(
                f"{self.card.model} came as precomputed embeddings, so {folder} has no network for images, "
                "and cannot monitor a folder. `farfield.evaluation.DriftTest` tests counts of your own."
            )
        self._backbone = self.card.backbone

    @property
    def title(self) -> str:
        card = self.card
        return f"{card.detector}{'' if card.beta is None else f' at beta {card.beta:g}'} on {card.model}"

    @functools.cached_property
    def digest(self) -> str:
        """The digest of all that decides its verdicts. Exporting the same detector again keeps it."""
        card = self.card
        arrays = {
            name: digest_bytes(values.tobytes()).hex() for name, values in self._detector._arrays.items()
        }
        embedding = [self._backbone["network"], [feature.settings() for feature in self._features]]
        decoding = [self.reading.exif_rotation, self.reading.pixel_range]
        scoring = [card.kind, card.arguments, card.beta, card.classes, self.threshold.rank]
        return digest_json([embedding, decoding, scoring, arrays])

    @property
    def reading(self) -> ReadingOptions:
        """How its study decoded images."""
        backbone = self._backbone
        return ReadingOptions(
            exif_rotation=backbone["exif_rotation"], pixel_range=backbone.get("pixel_range")
        )

    def train_images(self, source: StudyLike) -> TrainImages | None:
        """Its study's train rows, if this store or study file has them."""
        origin = self.card.origin
        return find_train_images(
            source, origin["study"], origin["run"], self._backbone["network"], self._features[0]
        )

    def network(self, store: str) -> ExportedNetwork:
        """Its network, once it has been loaded and found to be the one that it was fitted on."""
        from farfield.deploy.backbone import load_backbone

        load_backbone(self._backbone, self._detector.source)
        network = self._backbone["network"]
        train = self.train_images(store)  # an upgraded store may keep the rows under an older digest
        widths = [self.card.width, *(len(fit.mean) for fit in self._detector._fits[1:])]
        return ExportedNetwork(
            backbone=Backbone(self._detector.source),
            network=network,
            revision=self._backbone["revision"],
            digest=train.resolved.digest if train else digest_json(network),
            widths=list(zip(self._features, widths, strict=True)),
        )

    def judge(self, layers: list[Array]) -> pd.DataFrame:
        """The verdicts of some images, from their rows of each feature."""
        verdicts = self._detector._verdicts(layers, None, [None] * len(layers[0]))
        return pd.DataFrame(map(vars, verdicts))

    @property
    def _features(self) -> list[Feature]:
        names = [name for name in ("feature", "inner_feature") if name in self._backbone]
        return [Feature.from_json(self._backbone[name]) for name in names]
