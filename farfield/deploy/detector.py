"""A fitted detector with its threshold."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from farfield._utils.arrays import Array, as_rows
from farfield._utils.display import html_view
from farfield._utils.forks import TORCH_LOCK, prepare_for_forks
from farfield._utils.hashing import digest_bytes, digest_json
from farfield._utils.names import FUSED, VARIANTS
from farfield._utils.progress import tracking
from farfield.deploy.folder import checksum_of, locate_source, read_folder, refuse_code, with_prefix
from farfield.deploy.reference import REFERENCE, read_reference
from farfield.detectors.fusion import Fusion, layer_distances
from farfield.detectors.gaussians import Gaussians, Scorer
from farfield.detectors.outlier_probe import OutlierProbe
from farfield.errors import InputError, abbreviate
from farfield.evaluation.threshold import Threshold
from farfield.features.backbone import Backbone

if TYPE_CHECKING:
    from torch import Tensor

    from farfield.deploy.module import DetectorModule
    from farfield.features.extraction.chunks import Images
    from farfield.features.extraction.extractor import Extractor
    from farfield.features.extraction.given_images import ImageLike
    from farfield.features.networks.network import Network

_BLOCK_IMAGES = 256
_MIN_IMAGES_TO_FREEZE = 200

log = logging.getLogger(__name__)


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

    Examples
    --------
    >>> detector = farfield.load_detector("detector")  # doctest: +SKIP
    >>> [verdict.is_ood for verdict in detector.score(["oak.jpg", "sofa.jpg"])]  # doctest: +SKIP
    [False, True]
    """
    detector = Detector(folder, checkpoint, device, trust_code=trust_code)
    if detector.card.backbone:
        _ = detector._extractor  # other weights are refused now, and not at the first image
    return detector


class Detector:
    """An exported detector, which gives verdicts on images. `load_detector` returns one.

    `card` says what it is, `threshold` how it was calibrated, and `checksum` tells it from other exports.
    It can be shared by threads, inherited by forked processes, copied and pickled.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        *,
        trust_code: bool = False,
    ) -> None:
        prepare_for_forks()
        self._loaded: Extractor | None = None
        self._rival_scores: Callable[[Array, ArrayLike | None], Array] | None = None
        self._folder, self._device = Path(folder).absolute(), device
        self._checkpoint = str(Path(checkpoint).absolute()) if checkpoint else None
        self.card, self._arrays = read_folder(Path(folder))
        self.checksum = checksum_of(Path(folder))
        card = self.card
        if card.backbone and not trust_code:
            refuse_code(card.backbone.source, self._folder, self.checksum)
        self.threshold = Threshold(self._arrays["calibration"], card.accept, card.confidence, card.threshold)

        def fit(name: str) -> Gaussians:
            return Gaussians(**with_prefix(name, self._arrays), **getattr(card, name))

        self._whitening = fit("whitening") if card.whitening else None
        self._fits = [fit("gaussians"), fit("inner")] if card.inner else [fit("gaussians")]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle all but the network, which is loaded and checked again at the first image.

        The card goes along, so a copy runs only code that was trusted, even if the export is replaced.
        """
        return vars(self) | {"_loaded": None, "_rival_scores": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        prepare_for_forks()
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Detector":
        """Copy all but the loaded network, which the two share as threads do."""
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo), _loaded=self._loaded)
        return twin

    def _repr_html_(self) -> str:
        title, *lines = self.describe().splitlines()
        ask = [".score(images)", ".module()"] if self.card.backbone else [".score_embeddings(X)"]
        return html_view(title, [*lines, f"Classes: {abbreviate(self.card.classes) or 'none'}."], ask=ask)

    @property
    def title(self) -> str:
        """Name the detector, as in `md at beta 1 on resnet18`."""
        beta = "" if self.card.beta is None else f" at beta {self.card.beta:g}"
        return f"{self.card.detector}{beta} on {self.card.model}"

    @property
    def widths(self) -> list[int]:
        """List the width of each layer that it scores: the embedding, and for `fused` the inner layer."""
        return [self.card.width, *(len(fit.mean) for fit in self._fits[1:])]

    @functools.cached_property
    def backbone(self) -> Backbone:
        """Return the detector's `Backbone`, with the current paths of the network's files."""
        if self.card.backbone is None:
            raise InputError(
                f"{self.card.model} came as precomputed embeddings, so this detector has no network "
                "for images. Use `score_embeddings`."
            )
        source = locate_source(self.card.backbone.source, self._folder, self.checksum, self._checkpoint)
        return self.card.backbone.replace(source=source)

    @functools.cached_property
    def digest(self) -> str:
        """Hash the network, fit and threshold. Unlike `checksum`, this is the same after another export."""
        card, backbone = self.card, self.card.backbone
        assert backbone, "precomputed embeddings have no verdicts on images"
        embedding = [backbone.identity.to_json(), [feature.settings() for feature in backbone.features]]
        decoding = [backbone.decoding.exif_rotation, backbone.decoding.pixel_range]
        scoring = [card.kind, card.arguments, card.beta, card.classes, self.threshold.rank]
        fitted = {name: values for name, values in self._arrays.items() if not name.startswith(REFERENCE)}
        arrays = {name: digest_bytes(values.tobytes()).hex() for name, values in fitted.items()}
        return digest_json([embedding, decoding, scoring, arrays])

    @property
    def reference(self) -> tuple[Array, Array] | None:
        """Return the rows (N, d) and scores (N,) of a sample of the calibration images, if it holds one."""
        return read_reference(self._arrays)

    def describe(self) -> str:
        """Say in two lines what the detector is, and what its threshold promises."""
        card, (low, high) = self.card, self.threshold.interval
        surely = "on average" if card.confidence is None else f"with {card.confidence * 100:g}% confidence"
        return (
            f"{self.title}, with the threshold {card.threshold:.6g}.\n"
            f"It accepts at least {card.accept * 100:g}% of ID {surely}. "
            f"{len(self.threshold.scores):,} samples ({card.calibrated_on}) put this threshold's own "
            f"share between {low:.1%} and {high:.1%}, with 95% confidence."
        )

    def score(self, images: "Iterable[ImageLike] | ImageLike") -> list[Verdict]:
        """Give each image a verdict. Several threads may call this at once.

        Parameters
        ----------
        images
            One image or several. Each is a path, an image file's bytes, a PIL image, or a uint8 array of
            the shape (H, W) or (H, W, C) in RGB order. An array (N, H, W, C) is N images. An iterator is read
            as it goes, and may reuse or close what it has yielded.

        Raises
        ------
        InputError
            If an image cannot be read.
        """
        from farfield.features.extraction.given_images import as_images, in_blocks

        given = as_images(images)
        count = len(given) if isinstance(given, Sequence) else 0
        paths: list[str | None] = []
        blocks = in_blocks(given, self.backbone.decoding, self.block_size, paths)
        verdicts: list[Verdict] = []
        with (
            tracking("score", count, "images") as advance,
            contextlib.closing(self.stream(blocks, count)) as stream,
        ):
            for outcomes in stream:
                for outcome in outcomes:
                    if isinstance(outcome, InputError):
                        raise outcome
                    verdicts.append(dataclasses.replace(outcome, path=paths[len(verdicts)]))
                advance(len(outcomes))
        return verdicts

    def stream(
        self, blocks: Iterable["Images"], count: int, *, dedicated: bool = False
    ) -> Generator[list[Verdict | InputError], None, None]:
        """Yield, for each block, the verdict or the error of each of its images.

        `count` is their total, or 0 if that is unknown. A process that is `dedicated` to scoring freezes the
        network, and changes BLAS's number of threads.
        """
        extractor = self._extractor
        extractor.freeze |= dedicated and count >= _MIN_IMAGES_TO_FREEZE
        # Use one BLAS thread, because idle ones busy-wait and slow the network. k-NN detectors gain more than
        # they lose, so they keep all.
        blas = ThreadpoolController() if dedicated and "bank" not in self._arrays else None
        with contextlib.closing(
            self.backbone.embed(blocks, extractor, parallel=count != 1)
        ) as embedded_blocks:
            for block in embedded_blocks:
                outcomes: dict[int, Verdict | InputError] = dict(block.unreadable)
                if len(block.positions):
                    with blas.limit(limits=1, user_api="blas") if blas else contextlib.nullcontext():
                        outcomes.update(
                            zip(block.positions.tolist(), self.verdicts(block.layers), strict=True)
                        )
                yield [outcomes[position] for position in range(len(outcomes))]

    @property
    def block_size(self) -> int:
        """Choose how many images to give `stream` in a block: a whole number of the network's batches."""
        batch_size = self._extractor.batch_size
        return batch_size * max(2, _BLOCK_IMAGES // batch_size)

    def score_embeddings(
        self, X: ArrayLike, logits: ArrayLike | None = None, *, inner: ArrayLike | None = None
    ) -> list[Verdict]:
        """Give each row of embeddings a verdict.

        Parameters
        ----------
        X
            The embeddings, of shape (N, d).
        logits
            Their logits, of shape (N, K). They are needed only if the study was given logits without a head.
        inner
            For `fused`, the mean of the inner layer, of shape (N, d_inner). It is not needed if the detector
            was fitted on precomputed embeddings.
        """
        rows = as_rows(X)
        if rows.shape[1] != self.card.width:
            raise InputError(
                f"This detector takes embeddings of width {self.card.width}, not {rows.shape[1]}."
            )
        if self.card.inner is None:
            if inner is not None:
                raise InputError(f"This {self.card.detector} detector has no inner layer. Leave out `inner`.")
            return self.verdicts([rows], logits)
        shape = len(rows), self.widths[1]
        if inner is None or np.shape(inner) != shape:
            assert self.card.backbone
            raise InputError(
                "This fused detector also needs `inner`: the mean of the layer "
                f"{self.card.backbone.features[1].layer} for each sample, of the shape {shape}. "
                "`score` computes both from images."
            )
        return self.verdicts([rows, as_rows(inner, "inner")], logits)

    def verdicts(self, layers: Sequence[Array], logits: ArrayLike | None = None) -> list[Verdict]:
        """Score rows without checking them. `layers` has an array (N, width) for each of `widths`."""
        with TORCH_LOCK:  # a fork during a product can leave BLAS's threads waiting for ever
            return self._verdicts(layers, logits)

    def _verdicts(self, layers: Sequence[Array], logits: ArrayLike | None) -> list[Verdict]:
        rows = layers[0]
        distances = Scorer(self._fits[0])(self._whitening.whiten(rows) if self._whitening else rows)
        kind, classes = self.card.kind, dict(enumerate(self.card.classes))
        if kind in VARIANTS:
            scores = distances.scores()[VARIANTS.index(kind)]
        elif kind == FUSED:
            scores = self._fusion.scores(list(map(layer_distances, self._fits, layers)))
        else:
            scores = self._rival(rows, logits)
        if probe := self._probe:
            scores = probe.scores(rows, scores)
        columns = scores.tolist(), self.threshold.p_values(scores).tolist(), distances.nearest.tolist()
        # `not >=` also flags a NaN, which a network may give for a bizarre input.
        return [
            Verdict(None, score, p_value, not score >= self.threshold.value, classes.get(nearest))
            for score, p_value, nearest in zip(*columns, strict=True)
        ]

    def transform(self, image: "ImageLike") -> "Tensor":
        """Preprocess one image into the tensor (C, H, W) of which `module()` takes a batch."""
        from farfield.features.extraction.given_images import as_picture

        picture = as_picture(image, self.backbone.decoding)
        return self._extractor.transform(picture.open(self._extractor.view.least_side))

    def module(self, *, backbone: bool = True) -> "DetectorModule":
        """Build a torch module that gives scores (N,), and has a `threshold` buffer.

        The Mahalanobis detectors, `fused` and `few_shot` are differentiable. The rivals are not.

        Parameters
        ----------
        backbone
            With it, the module takes preprocessed images (N, C, H, W). Without it, it takes embeddings
            (N, d), and for `fused` the inner layer's rows as a second argument.
        """
        from farfield.deploy.module import (
            DetectorModule,
            FewShotScore,
            FusedScore,
            MahalanobisScore,
            RivalScore,
        )
        from farfield.features.networks.network import Embedder

        embedder = Embedder(self.load_network(), self.backbone.features) if backbone else None
        scorer: MahalanobisScore | FusedScore | FewShotScore | RivalScore
        if self.card.kind == FUSED:
            scorer = FusedScore(self._fits, self._fusion)
        elif self.card.kind in VARIANTS:
            scorer = MahalanobisScore(self.card.kind, self._fits[0], self._whitening)
        else:
            scorer = RivalScore(lambda rows: self._rival(rows, None))
        if probe := self._probe:
            assert not isinstance(scorer, RivalScore)
            scorer = FewShotScore(scorer, probe)
        rebuild = functools.partial(self.module, backbone=backbone)
        precision = self.backbone.identity.precision if backbone else "float32"
        return DetectorModule(embedder, scorer, self.card.threshold, rebuild, precision)

    def load_network(self) -> "Network":
        """Load a new copy of the network that it was fitted on. Raise `InputError` for any other."""
        network = self.backbone.load()
        if not self.backbone.checked:
            _warn_if_checks_fail(self.backbone, network)
        return network

    @property
    def _extractor(self) -> "Extractor":
        """Load the network onto the device, once."""
        if self._loaded is None:
            with TORCH_LOCK:
                self._loaded = self._loaded or self.backbone.extractor(self.load_network(), self._device)
        return self._loaded

    @property
    def _fusion(self) -> Fusion:
        return Fusion(**with_prefix("fusion", self._arrays))

    @property
    def _probe(self) -> OutlierProbe | None:
        """Return what `few_shot` adds to the detector of its card's `kind`."""
        arrays = with_prefix("probe", self._arrays)
        return OutlierProbe(**arrays) if arrays else None

    def _rival(self, rows: Array, logits: ArrayLike | None) -> Array:
        if self._rival_scores is None:
            with TORCH_LOCK:  # `cached_property` has a lock too, but a fork does not wait for it
                self._rival_scores = self._rival_scores or self._restore_rival()
        return self._rival_scores(rows, logits)

    def _restore_rival(self) -> Callable[[Array, ArrayLike | None], Array]:
        """Restore the rival, as a function from rows and logits to scores."""
        from farfield.detectors.rivals import make_rival

        head = with_prefix("head", self._arrays)
        rival = make_rival(
            self.card.kind,
            dict(self.card.arguments),
            (head["weight"], head["bias"]) if "weight" in head else None,
        )
        rival.restore(with_prefix("state", self._arrays), self._arrays.get("bank"))

        def score(rows: Array, logits: ArrayLike | None) -> Array:
            if "columns" not in head:
                return rival.score_samples(rows)
            if logits is None:
                raise InputError(
                    f"{self.card.detector} was fitted on logits without a head, so pass `logits` too."
                )
            return rival.score_samples(rows, np.asarray(logits)[:, head["columns"]])

        return score


def _warn_if_checks_fail(backbone: Backbone, network: "Network") -> None:
    """Check a network that was fitted unchecked. It keeps embedding as it was fitted, whatever is found."""
    from farfield.features.networks.loading import resolve

    try:
        checked = resolve(backbone.source, network, backbone.features[0])
    except InputError as error:
        problem = str(error)
    else:
        if checked.correction:
            problem = f"{checked.correction}."
        elif checked.may_embed_logits:
            problem = f"{checked.no_head}."
        else:
            return
    log.warning(
        "This detector was fitted by release 0.1.0, and embeds as it did then. The checks of %s now say: %s "
        "Run the study again, and export again.",
        network.architecture,
        problem,
    )
