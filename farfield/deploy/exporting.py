"""From a run to an exported detector."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from farfield._utils.arrays import Array
from farfield._utils.names import FUSED, INNER_LAYER, LAST_LAYER, PLAIN, TRAIN, VAL, beta_name
from farfield.deploy.choosing import HALF_OF_VAL, choose_and_calibrate
from farfield.deploy.detector import Detector
from farfield.deploy.folder import ONNX, Card, checksum_of, prefixed, write_folder
from farfield.deploy.local_files import for_card, remember_paths
from farfield.detectors.calibrating import Candidate
from farfield.detectors.registry import RIVALS
from farfield.errors import InputError, abbreviate
from farfield.evaluation.threshold import Threshold, TooFewSamplesError
from farfield.features.networks.sources import Source, TrainedSource
from farfield.query import Results, open_store
from farfield.query.recommendation import has_recommendation
from farfield.query.results import output_destination
from farfield.query.view import View
from farfield.steps.fits import Fit, StoredFit
from farfield.steps.fused import FitLayer, FusedScales
from farfield.steps.heads import Head
from farfield.steps.networks import Resolve
from farfield.steps.rivals import FitRival, ScoreRival
from farfield.steps.training import WEIGHTS, Train
from farfield.study import StudyLike
from farfield.writing import writing
from farfield.writing.kinds import EXPORT

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")

log = logging.getLogger(__name__)


def export(
    study: Results | StudyLike,
    folder: str | os.PathLike[str],
    *,
    model: str | None = None,
    detector: str | None = None,
    beta: float | None = None,
    accept: float = 0.95,
    weights: bool = False,
    confidence: float | None = None,
    onnx: bool = False,
) -> Detector:
    """Write a detector whose threshold accepts a share `accept` of ID. An earlier export there is replaced.

    Whichever of `model`, `detector` and `beta` is left out is chosen as for the recommendation. `weights`
    includes the backbone's, so that scoring needs neither the hub nor the checkpoint. With a
    `confidence`, the threshold accepts that share so surely, and not merely on average. `onnx` adds
    `detector.onnx`, which needs no torch; if that fails, nothing is written.
    """
    results = study if isinstance(study, Results) else open_store(study)
    destination = output_destination(results, folder, EXPORT)
    if results.changed_keys:
        raise InputError(
            f"The study has changed since its last run, in {abbreviate(results.changed_keys)}, so that run's "
            f"detector is not this study's. Run it first. To export the old one, add --run {results.run}, or "
            "in Python give `open_store` that `run=`."
        )
    if onnx and (absent := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]):
        raise InputError(f"Exporting to ONNX needs {', '.join(absent)}: pip install 'farfield[onnx]'.")
    chosen, scores, source = choose_and_calibrate(results, model, detector, beta, for_onnx=onnx)
    threshold = _calibrate(results, chosen.model, scores, source, accept, confidence)
    if not (model or detector or onnx or beta is not None) and has_recommendation(results.view):
        advised = results.recommendation()
        if chosen != (advised.model, advised.detector, advised.beta):
            log.info(
                "All of val recommends %s. This choice saw only half of it, and differs.", advised.choice
            )

    is_fused = results.view.summary.detectors.get(chosen.detector) == FUSED
    fields, arrays = _fused(results.view, chosen.model) if is_fused else _fitted(results, chosen)
    with writing(destination) as (staged,), _as_os_errors():
        staged.mkdir()
        backbone, local = _backbone(results, chosen.model, staged, weights=weights)
        if backbone and local:
            project = Path(results.definition.folder).resolve() if results.definition else None
            backbone["source"] = for_card(local, staged, destination.target, project).to_json()
            if is_fused:
                inner = results.view.load(Resolve, chosen.model, None, INNER_LAYER)
                backbone["inner_feature"] = inner.feature.settings()
        card = Card(
            # A local `hf` model without a name is called by its path.
            Path(chosen.model).name if chosen.model.startswith(("/", "~", "..")) else chosen.model,
            chosen.detector,
            beta=chosen.beta,
            classes=results.view.index(chosen.model, TRAIN).classes,
            width=results.view.embedding(chosen.model, TRAIN).width,
            accept=accept,
            confidence=confidence,
            threshold=threshold.value,
            calibrated_on=source,
            backbone=backbone,
            origin={"study": results.study, "run": results.run, **results.view.catalog.provenance},
            **fields,
        )
        write_folder(staged, card, arrays | {"calibration": threshold.scores})
        if local:
            remember_paths(local, staged, checksum_of(staged))
        if onnx and local:
            from farfield.deploy.onnx_export import write_onnx

            converted = Detector(staged, device="cpu", trust_code=True)
            converted.source = local  # the card's paths start at the final folder
            write_onnx(converted, staged / ONNX, results.definition)
    return Detector(destination.target, trust_code=True)  # the code is the caller's own study's


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Report a failed write by safetensors, as on a full disk, like any other."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _calibrate(
    results: Results, model: str, scores: Array, source: str, accept: float, confidence: float | None
) -> Threshold:
    """Set the threshold, or say how many more samples which set needs."""
    try:
        return Threshold.calibrate(scores, accept, confidence)
    except TooFewSamplesError as error:
        if not source.startswith(HALF_OF_VAL):
            raise InputError(
                f"{error.shortfall} They are {source}, which needs {error.needed - len(scores):,} more. "
                "Or ask for less."
            ) from None
        more = 2 * error.needed - 1 - results.view.embedding(model, VAL).rows
        raise InputError(
            f"{error.shortfall} They are {source}, so val needs {more:,} more. Or add a `calibration` set "
            f"of {error.needed:,}, or ask for less."
        ) from None


def embed_images(results: Results, model: str, images: Sequence[str], device: str) -> Array:
    """New images, embedded as the study's own were."""
    from farfield.deploy.backbone import ImageEmbedder, load_backbone

    with tempfile.TemporaryDirectory() as folder:
        backbone, source = _backbone(results, model, Path(folder), weights=False)
        if backbone is None or source is None:
            raise InputError(f"{model} came as precomputed embeddings, so there is no network for images.")
        return ImageEmbedder(backbone, load_backbone(backbone, source), device)(images)


def _fitted(results: Results, chosen: Candidate) -> tuple[dict[str, Any], dict[str, Array]]:
    """A rival keeps the Gaussians at beta = 0 too, to name the nearest class."""
    view = results.view
    fits: dict[str, StoredFit | None] = {"gaussians": view.plain_fit(chosen.model), "whitening": None}
    fields: dict[str, Any] = {"kind": chosen.detector, "arguments": {}}
    arrays: dict[str, Array] = {}
    if chosen.beta is not None:
        fits = {
            "gaussians": view.load(Fit, chosen.model, TRAIN, beta_name(chosen.beta)),
            "whitening": view.find(Fit, chosen.model, TRAIN, PLAIN),
        }
    else:
        kind = view.summary.detectors[chosen.detector]
        needs, scores = RIVALS[kind].needs, view.load(ScoreRival, chosen.model, VAL, chosen.detector)
        fields = {"kind": kind, "arguments": scores.arguments}
        if needs.logits:
            head = view.load(Head, chosen.model)
            arrays |= prefixed("head", {"weight": head.weight, "bias": head.bias, "columns": head.columns})
        if needs.fits_train:
            arrays |= prefixed("state", view.load(FitRival, chosen.model, TRAIN, chosen.detector).state or {})
        if needs.searches_train:
            arrays["bank"] = view.embedding(chosen.model, TRAIN).values[:]
    for name, fit in fits.items():
        fields[name] = fit and fit.record()
        arrays |= prefixed(name, vars(fit.gaussians)) if fit else {}
    return fields, arrays


def _fused(view: View, model: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """The card's fields and the arrays of a fused detector."""
    last = view.load(FitLayer, model, TRAIN, LAST_LAYER)
    fields: dict[str, Any] = {"kind": FUSED, "arguments": {}, "gaussians": last.scalars, "whitening": None}
    arrays = prefixed("gaussians", last.matrices) | prefixed(
        "fusion", vars(view.load(FusedScales, model, VAL).fusion)
    )
    if inner := view.find(FitLayer, model, TRAIN, INNER_LAYER):
        fields["inner"] = inner.scalars
        arrays |= prefixed("inner", inner.matrices)
    return fields, arrays


def _backbone(
    results: Results, model: str, folder: Path, *, weights: bool
) -> tuple[dict[str, Any] | None, Source | None]:
    """Describe a model's network, and give its source with absolute paths. Weights go into `folder`."""
    view = results.view
    if not view.entry(Resolve, model):
        return None, None
    resolved = view.load(Resolve, model)
    source = resolved.source
    if isinstance(source, TrainedSource):
        (folder / WEIGHTS).write_bytes(view.load(Train, model, TRAIN).weights)
        source = dataclasses.replace(source, checkpoint=str(folder / WEIGHTS))
    elif source.checkpoint or not resolved.name:  # the store knows local files by digest alone
        study = results.definition
        entry = next((entry for entry in study.models if entry.name == model), None) if study else None
        if study is None or entry is None:
            raise InputError(
                f"{model} was loaded from local files, which only its study file names. Give that, "
                "not the store."
            )
        local = entry.source(study.folder)
        source = dataclasses.replace(
            source,
            name=local.name,
            checkpoint=local.checkpoint,
            folder=local.folder if entry.factory else None,
        )
    backbone: dict[str, Any] = {
        "network": resolved.network,
        "revision": resolved.revision,
        "feature": resolved.feature.settings(),
        "checked": resolved.checked_feature is not None,
        "exif_rotation": view.summary.datasets[VAL].exif_rotation,
    }
    if pixel_range := view.summary.datasets[VAL].pixel_range:
        backbone["pixel_range"] = pixel_range
    if not isinstance(source, TrainedSource) and (weights or not (source.pretrained or source.checkpoint)):
        from farfield.deploy.backbone import pack_weights

        source = pack_weights(backbone, source, folder)
    return backbone, source
