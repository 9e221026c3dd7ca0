"""A fitted detector with its threshold."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows, spans
from farfield._utils.html import html_view
from farfield._utils.names import FUSED, VARIANTS
from farfield._utils.progress import tracking
from farfield.deploy.folder import checksum_of, read_folder, under
from farfield.deploy.local_files import locate_source, refuse_code
from farfield.detectors.fusion import Fusion, layer_distances
from farfield.detectors.gaussians import Gaussians
from farfield.detectors.scoring import Scorer
from farfield.errors import InputError, abbreviate
from farfield.evaluation.threshold import Threshold
from farfield.features.networks.sources import Source

if TYPE_CHECKING:
    from torch import Tensor

    from farfield.deploy.backbone import ImageEmbedder
    from farfield.deploy.given_images import ImageLike
    from farfield.deploy.module import DetectorModule


@dataclass(frozen=True)
class Verdict:
    """A higher `score` is more in-distribution. `p_value` is the chance of an ID score this low or lower."""

    path: str | None
    score: float
    p_value: float
    is_ood: bool
    nearest_class: str | None


def load_detector(
    folder: str | os.PathLike[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> "Detector":
    """Load what `farfield export` wrote.

    Parameters
    ----------
    folder
        The export.
    checkpoint
        Where the backbone's weights now lie, if they moved.
    device
        Where the network runs: `auto`, `cpu`, `cuda` or `mps`.
    trust_code
        Run the Python code that the export holds or names. An export of a `factory` is refused without it.
    """
    detector = Detector(
        Path(folder), os.fspath(checkpoint) if checkpoint else None, device, trust_code=trust_code
    )
    if detector.card.backbone:
        _ = detector._embedder  # other weights are refused now, and not at the first image
    return detector


class Detector:
    """An exported detector, which gives verdicts on images. `load_detector` returns one.

    `card` says what it is, `threshold` how it was calibrated, and `checksum` tells it from other exports.
    """

    def __init__(
        self, folder: Path, checkpoint: str | None = None, device: str = "auto", *, trust_code: bool = False
    ) -> None:
        self._folder, self._checkpoint, self._device = folder.absolute(), checkpoint, device
        self.card, self._arrays = read_folder(folder)
        self.checksum = checksum_of(folder)
        if self.card.backbone and not trust_code:
            refuse_code(Source.from_json(self.card.backbone["source"]), self._folder, self.checksum)
        self.threshold = Threshold(self._arrays["calibration"], self.card.accept, self.card.confidence)
        self._gaussians = Gaussians(**under("gaussians", self._arrays), **self.card.gaussians)
        self._whitening = (
            Gaussians(**under("whitening", self._arrays), **self.card.whitening)
            if self.card.whitening
            else None
        )
        self._fits = [self._gaussians]
        if self.card.inner:
            self._fits.append(Gaussians(**under("inner", self._arrays), **self.card.inner))

    def _repr_html_(self) -> str:
        title, *lines = self.describe().splitlines()
        ask = [".score(images)", ".module()"] if self.card.backbone else [".score_embeddings(X)"]
        return html_view(title, [*lines, f"Classes: {abbreviate(self.card.classes) or 'none'}."], ask=ask)

    def describe(self) -> str:
        card, (low, high) = self.card, self.threshold.interval
        beta = "" if card.beta is None else f" at beta {card.beta:g}"
        surely = "on average" if card.confidence is None else f"with {card.confidence * 100:g}% confidence"
        return (
            f"{card.detector}{beta} on {card.model}, with the threshold {card.threshold:.6g}.\n"
            f"It accepts at least {card.accept * 100:g}% of ID {surely}. "
            f"{len(self.threshold.scores):,} samples ({card.calibrated_on}) put this threshold's own "
            f"share between {low:.1%} and {high:.1%}, with 95% confidence."
        )

    def score(self, images: "Iterable[ImageLike] | ImageLike") -> list[Verdict]:
        """A verdict for each path, image file's bytes, PIL image or uint8 array (H, W, 3) in RGB.

        Several threads may call this at once.
        """
        from farfield.deploy.given_images import list_images, path_of

        listed = list_images(images)
        verdicts = []
        with tracking("score", len(listed), "images") as advance:
            for span in spans(len(listed), 256):
                paths = [path_of(image) for image in listed[span]]
                verdicts += self._verdicts(self._embedder.layers(listed[span]), None, paths)
                advance(len(paths))
        return verdicts

    def score_embeddings(
        self, X: ArrayLike, logits: ArrayLike | None = None, *, inner: ArrayLike | None = None
    ) -> list[Verdict]:
        """A verdict for each row (N, d).

        `logits` are needed only if the study was given logits without a head. `fused` needs the rows of
        its `inner` layer, unless it was fitted on precomputed embeddings.
        """
        rows = as_rows(X)
        if rows.shape[1] != self.card.width:
            raise InputError(
                f"This detector takes embeddings of width {self.card.width}, not {rows.shape[1]}."
            )
        if self.card.inner is None:
            if inner is not None:
                raise InputError(f"This {self.card.detector} detector has no inner layer. Leave out `inner`.")
            return self._verdicts([rows], logits, [None] * len(rows))
        shape = len(rows), len(self._fits[1].mean)
        if inner is None or np.shape(inner) != shape:
            layer = self._described_backbone()["inner_feature"]["layer"]
            raise InputError(
                f"This fused detector also needs `inner`: the mean of the layer {layer} for each sample, of "
                f"the shape {shape}. `score` computes both from images."
            )
        return self._verdicts([rows, as_rows(inner, "inner")], logits, [None] * len(rows))

    def transform(self, image: "ImageLike") -> "Tensor":
        """One image as the tensor that `module()` takes."""
        return self._embedder.network.transform(self._embedder.open(image))

    def module(self, *, backbone: bool = True) -> "DetectorModule":
        """A torch module from preprocessed images, or without the `backbone` from embeddings, to scores.

        It has a `threshold` buffer. The Mahalanobis detectors and `fused` are differentiable; the rivals are
        not. Without the backbone, `fused` takes the inner layer's rows as a second argument.
        """
        from farfield.deploy.backbone import features_of, load_backbone
        from farfield.deploy.module import DetectorModule, FusedScore, MahalanobisScore, RivalScore
        from farfield.features.networks.network import Embedder

        embedder = None
        if backbone:
            described = self._described_backbone()
            embedder = Embedder(load_backbone(described, self.source), features_of(described))
        if self.card.kind == FUSED:
            return DetectorModule(embedder, FusedScore(self._fits, self._fusion), self.card.threshold)
        if self.card.kind in VARIANTS:
            return DetectorModule(
                embedder,
                MahalanobisScore(self.card.kind, self._gaussians, self._whitening),
                self.card.threshold,
            )
        return DetectorModule(embedder, RivalScore(lambda rows: self._rival(rows, None)), self.card.threshold)

    def _verdicts(
        self, layers: list[Array], logits: ArrayLike | None, paths: list[str | None]
    ) -> list[Verdict]:
        rows = layers[0]
        distances = Scorer(self._gaussians)(self._whitening.whiten(rows) if self._whitening else rows)
        kind, classes = self.card.kind, dict(enumerate(self.card.classes))
        if kind in VARIANTS:
            scores = distances.scores()[VARIANTS.index(kind)]
        elif kind == FUSED:
            scores = self._fusion.scores(list(map(layer_distances, self._fits, layers)))
        else:
            scores = self._rival(rows, logits)
        columns = scores.tolist(), self.threshold.p_values(scores).tolist(), distances.nearest.tolist()
        # Written so that a NaN, which a network may give for a bizarre input, is rejected.
        return [
            Verdict(path, score, p, not score >= self.threshold.value, classes.get(nearest))
            for path, score, p, nearest in zip(paths, *columns, strict=True)
        ]

    @functools.cached_property
    def _fusion(self) -> Fusion:
        return Fusion(**under("fusion", self._arrays))

    @functools.cached_property
    def _rival(self) -> Callable[[Array, ArrayLike | None], Array]:
        from farfield.detectors.rivals import make_rival

        head = under("head", self._arrays)
        rival = make_rival(
            self.card.kind,
            dict(self.card.arguments),
            (head["weight"], head["bias"]) if "weight" in head else None,
        )
        rival.restore(under("state", self._arrays), self._arrays.get("bank"))

        def score(rows: Array, logits: ArrayLike | None) -> Array:
            if "columns" not in head:
                return rival.score_samples(rows)
            if logits is None:
                raise InputError(
                    f"{self.card.detector} was fitted on logits without a head, so pass `logits` too."
                )
            return rival.score_samples(rows, np.asarray(logits)[:, head["columns"]])

        return score

    def _described_backbone(self) -> Mapping[str, Any]:
        if self.card.backbone is None:
            raise InputError(
                f"{self.card.model} came as precomputed embeddings, so this detector has no network "
                "for images. Use `score_embeddings`."
            )
        return self.card.backbone

    @functools.cached_property
    def source(self) -> Source:
        """What its network is loaded from, with the paths at which those files now lie."""
        source = Source.from_json(self._described_backbone()["source"])
        return locate_source(source, self._folder, self.checksum, self._checkpoint)

    @functools.cached_property
    def _embedder(self) -> "ImageEmbedder":
        """Each has a network of its own, so it is harmless if two threads build one at once."""
        from farfield.deploy.backbone import ImageEmbedder, load_backbone

        backbone = self._described_backbone()
        return ImageEmbedder(backbone, load_backbone(backbone, self.source), self._device)
