"""From a run to an exported detector."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from farfield._utils.names import FUSED, TRAIN, VAL
from farfield._utils.plugins import source_file
from farfield.deploy.choosing import HALF_OF_VAL, Calibration, choose_and_calibrate
from farfield.deploy.contents import detector_contents
from farfield.deploy.detector import Detector
from farfield.deploy.folder import ONNX, Card, checksum_of, for_card, remember_paths, write_folder
from farfield.deploy.reference import reference_arrays
from farfield.detectors.recommendation import Candidate
from farfield.errors import InputError, abbreviate
from farfield.evaluation.ood import accepting_threshold
from farfield.evaluation.threshold import Threshold, TooFewSamplesError
from farfield.features.backbone import Backbone
from farfield.features.networks.sources import FactorySource
from farfield.features.probes import measure_probes
from farfield.query import Results, open_store
from farfield.query.detection import detector_scores
from farfield.query.networks import backbone_of
from farfield.query.recommendation import deployed_choice, describe_choice, has_recommendation
from farfield.query.results import output_destination
from farfield.query.same_study import InputDigests
from farfield.query.view import View
from farfield.steps.embedding.recognition import agreeing_embeddings
from farfield.steps.training import WEIGHTS
from farfield.study import Study, StudyLike
from farfield.study.inputs import scan_inputs
from farfield.study.ownership import is_file_of, recorded_owner
from farfield.writing import writing
from farfield.writing.kinds import EXPORT

_NOTABLE_LOSS = 0.1  # of the share of OOD images that are caught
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
    """Write a fitted detector with its threshold into a folder, and return it.

    Parameters
    ----------
    study
        A study file, a store, or the `Results` of a run.
    folder
        Where to write it. An earlier export there is replaced.
    model, detector, beta
        Whichever is left out is chosen as for the recommendation. Without a `calibration` set, naming one
        lowers the threshold enough to allow for a choice that was made on val.
    accept
        The share of in-distribution images that the threshold accepts, on average.
    weights
        Include the backbone's weights, so that scoring needs neither the hub nor the checkpoint.
    confidence
        Accept that share with this confidence, such as 0.95, and not merely on average.
    onnx
        Also write `detector.onnx`, which needs no torch. If that fails, nothing is written.

    Examples
    --------
    >>> detector = farfield.export("study.yaml", "detector", detector="md", beta=1)  # doctest: +SKIP
    >>> detector.title  # doctest: +SKIP
    'md at beta 1 on resnet18'
    """
    results = study if isinstance(study, Results) else open_store(study)
    destination = output_destination(results, folder, EXPORT)
    _refuse_another_studys_run(results)
    if onnx and (absent := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]):
        raise InputError(f"Exporting to ONNX needs {', '.join(absent)}: pip install 'farfield[onnx]'.")
    chosen, calibration = choose_and_calibrate(results, model, detector, beta, for_onnx=onnx)
    threshold = _calibrate(results, chosen.model, calibration, accept, confidence)
    if calibration.alternatives:
        plain, threshold = threshold, threshold.after_choice(calibration.alternatives)
        if threshold.rank < plain.rank:
            log.info(
                "The threshold is lowered, as val may have chosen this detector. A `calibration` set "
                "avoids that."
            )
    if threshold.accept < accept:
        log.warning(
            "Val is too small to promise %g%% for a detector that its results may have chosen, so this "
            "export promises %g%%. Add a `calibration` set, or leave the choice to `export`.",
            *(100 * accept, 100 * threshold.accept),
        )
    if not (model or detector or onnx or beta is not None) and has_recommendation(results.view):
        advised = deployed_choice(results.view)
        if chosen != advised:
            log.info(
                "All of val recommends %s. This choice saw only half of it, and differs.",
                describe_choice(*advised),
            )

    fields, arrays = detector_contents(results.view, chosen)
    is_fused = fields["kind"] == FUSED
    with writing(destination) as (staged,), _as_os_errors():
        staged.mkdir()
        local = backbone = backbone_of(results, chosen.model, with_inner_layer=is_fused)
        if local:
            if isinstance(local.source, FactorySource):
                local = _with_checked_probes(results, local)
            if weights or local.read_weights or not (local.source.pretrained or local.source.checkpoint):
                local = pack_weights(local, staged)
            if weights and isinstance(local.source, FactorySource) and not local.source.checkpoint:
                log.warning(
                    "The factory's network lists no weights, so any file that it reads is needed too."
                )
            project = Path(results.definition.folder).resolve() if results.definition else None
            backbone = local.replace(source=for_card(local.source, staged, destination.target, project))
            embedding = results.view.embedding(chosen.model, calibration.dataset)
            arrays |= reference_arrays(embedding, calibration.rows, calibration.scores)
        card = Card(
            # A local `hf` model without a name is called by its path.
            Path(chosen.model).name if chosen.model.startswith(("/", "~", "..")) else chosen.model,
            chosen.detector,
            beta=chosen.beta,
            classes=results.view.index(chosen.model, TRAIN).classes,
            width=results.view.embedding(chosen.model, TRAIN).width,
            accept=threshold.accept,
            confidence=confidence,
            threshold=threshold.value,
            calibrated_on=calibration.source,
            backbone=backbone,
            origin={"study": results.study, "run": results.run, **results.view.catalog.provenance},
            **fields,
        )
        write_folder(staged, card, arrays | {"calibration": threshold.scores})
        if local:
            remember_paths(local.source, staged, checksum_of(staged))
        if onnx and local:
            from farfield.deploy.onnx import write_onnx

            converted = Detector(staged, device="cpu", trust_code=True)
            converted.backbone = local  # the card's paths start at the final folder
            write_onnx(converted, staged / ONNX, results.definition)
    _log_detection_rate(results, chosen, threshold, is_default=accept == 0.95 and confidence is None)
    return Detector(destination.target, trust_code=True)  # the code is the caller's own study's


def _log_detection_rate(
    results: Results, chosen: Candidate, threshold: Threshold, *, is_default: bool
) -> None:
    """Say what the export catches of the OOD sets, and warn if that is far less than the report says."""
    metrics = results.metrics()
    is_own = (metrics["model"] == chosen.model) & (metrics["detector"] == chosen.detector)
    if not len(sets := metrics.loc[is_own, "dataset"].unique()):
        return
    val, *outliers = (
        detector_scores(results.view, chosen.model, name, chosen.detector, chosen.beta or 0)
        for name in (VAL, *sets)
    )
    caught, reported = (
        np.mean([np.mean(scores < limit) for scores in outliers])
        for limit in (threshold.value, accepting_threshold(val))
    )
    log.info("At its threshold it catches %.0f%% of the OOD images, as a mean over the sets.", 100 * caught)
    if is_default and caught < reported - _NOTABLE_LOSS:
        log.warning(
            "A threshold from all of val catches %.0f%%, but more of its %s calibration images score low. "
            "They may be too few, include junk, or differ from the rest.",
            *(100 * reported, f"{len(threshold.scores):,}"),
        )


def _refuse_another_studys_run(results: Results) -> None:
    """Raise `InputError` unless the run was asked for by its id, or is that of the study as it is now."""
    study = results.definition
    if results.changed_keys:
        problem = f"The study has changed since its last run, in {abbreviate(results.changed_keys)}"
    elif study and results.is_latest and _leads_to_other_inputs(study, results.view):
        problem = f"{study.file} has not been run, and the last run of that name had other data or weights"
    else:
        return
    raise InputError(
        f"{problem}, so that run's detector is not this study's. Run it first. To export the old one, add "
        f"--run {results.run}, or in Python give `open_store` that `run=`."
    )


def _with_checked_probes(results: Results, backbone: Backbone) -> Backbone:
    """Refuse a factory that has changed since the run, and add probes if the run recorded none."""
    network = backbone.load()  # which compares the probes, if there are any
    if backbone.probes:
        return backbone
    listings = []
    if results.definition:
        with contextlib.suppress(InputError):  # an export needs no images
            listings = [images.listing for images in scan_inputs(results.definition).images.values()]
    if agreeing_embeddings(results.view.store, backbone, network, listings) is None:
        raise InputError(
            f"{backbone.source.name} no longer gives the embeddings of this run. A module that it imports, "
            "or a file that it reads, has changed. Restore that, or run the study again."
        )
    return backbone.replace(probes=measure_probes(network))


def _leads_to_other_inputs(study: Study, view: View) -> bool:
    """Compare the inputs of a study that shares another file's name with the run's, if they are at hand."""
    owner = recorded_owner(view.store, study.name, study)
    if study.file is None or owner is None or is_file_of(study, owner.file):
        return False
    try:
        own = InputDigests.of_inputs(scan_inputs(study))
    except InputError:  # an export needs no images
        return False
    return own.resembles(InputDigests.of_run(view.store, view.catalog)) is False


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Report a failed write by safetensors, as on a full disk, like any other."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _calibrate(
    results: Results, model: str, calibration: Calibration, accept: float, confidence: float | None
) -> Threshold:
    """Set the threshold, or say how many more samples which set needs."""
    scores, source = calibration.scores, calibration.source
    try:
        return Threshold.calibrate(scores, accept, confidence)
    except TooFewSamplesError as error:
        if not source.startswith(HALF_OF_VAL):
            raise InputError(
                f"{error.shortfall} They are {source}, which needs {error.needed - len(scores):,} more."
                + (" Or ask for less." if len(scores) else "")
            ) from None
        val_rows = results.view.embedding(model, VAL).rows
        more = 2 * (error.needed - len(scores)) - 1 + val_rows % 2
        raise InputError(
            f"{error.shortfall} They are {source}, so val needs {more:,} more. Or add a `calibration` set "
            f"of {error.needed:,}, or ask for less."
        ) from None


def pack_weights(backbone: Backbone, folder: Path) -> Backbone:
    """Write the weights and a factory's files into `folder`. Return the backbone that loads from there."""
    source, file = backbone.source, folder / WEIGHTS
    if backbone.read_weights:
        file.write_bytes(backbone.read_weights())
        return backbone.replace(source=dataclasses.replace(source, checkpoint=str(file)), read_weights=None)
    import safetensors.torch

    from farfield.anchoring.architectures import plain_tensors

    network = backbone.load()
    if network.save:
        network.save(str(folder / "backbone"))
        return backbone.replace(source=dataclasses.replace(source, name=str(folder / "backbone")))
    tensors = {name: tensor.clone() for name, tensor in plain_tensors(network.module.state_dict()).items()}
    if tensors:  # a factory's network may have none
        file.write_bytes(safetensors.torch.save(tensors))
        source = dataclasses.replace(source, checkpoint=str(file), weights=None)  # it holds that entry alone
    if source.folder:
        code = Path(source_file(source.name, source.folder))
        if code.parent == Path(source.folder):
            own = [Path(name) for name in network.code_files() if Path(name).is_relative_to(code.parent)]
            names = sorted({code.name, *(path.relative_to(code.parent).as_posix() for path in own)})
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(code.parent / name, folder / name)
            backbone = backbone.replace(packed_modules=tuple(names))
            source = dataclasses.replace(source, folder=str(folder))
    return backbone.replace(source=source)
