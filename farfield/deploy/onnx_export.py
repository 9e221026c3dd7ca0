"""Writing `detector.onnx`, once ONNX Runtime has given the same scores as the Python detector."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image

from farfield._utils.arrays import Array, spans
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.image_sets import decoding_of, picture_of
from farfield.deploy.onnx_graph import PixelsToVerdicts, convert, first_line
from farfield.deploy.onnx_input import split_for_onnx
from farfield.errors import InputError
from farfield.features.data.formats import read_dataset
from farfield.features.extraction.precision import computing_in
from farfield.study import Study

TOLERANCE = 1e-3  # of max(|score|, 1)
_CHECKED_IMAGES = 16

log = logging.getLogger(__name__)


def write_onnx(detector: Detector, file: Path, study: Study | None) -> None:
    """Convert the detector, check it on some of the `study`'s images, and log how far the two differ."""
    framing, normalise = split_for_onnx(detector._embedder.network)
    module = PixelsToVerdicts(detector, normalise)
    images, described = _real_images(study, detector._described_backbone())
    log.info("Converting %s to ONNX.", detector.card.model)
    content = convert(detector, module, framing)
    pixels = np.stack([framing(image) for image in images])
    scores, _, is_ood, _ = _run(content, pixels, detector.card.model)

    with torch.no_grad(), computing_in("float32", torch.device("cpu")):
        layers = [rows.numpy() for rows in module.embedder(normalise(torch.tensor(pixels)))]
    on_pixels = _difference(scores, detector._verdicts(layers, None, [None] * len(images)))
    if not on_pixels <= TOLERANCE:
        raise InputError(
            f"{detector.card.model} cannot be converted to ONNX faithfully: on {described}, the "
            "scores differ "
            f"from Python's by up to {on_pixels:.1e} of max(|score|, 1), and {TOLERANCE:.0e} is allowed."
        )
    verdicts = detector.score(images)
    on_images = _difference(scores, verdicts)
    changed = np.count_nonzero(is_ood != [verdict.is_ood for verdict in verdicts])
    file.write_bytes(content)
    log.info(
        "Checked %s on %s. Its scores differ from Python's by up to %.1e of max(|score|, 1) on the same "
        "pixels, and %.1e with Pillow's resize. Verdicts that differ: %d.",
        *(file.name, described, on_pixels, on_images, changed),
    )
    network = detector._described_backbone()["network"]
    if network["precision"] != "float32" or network.get("decoding", "exact") != "exact":
        log.warning(
            "The threshold was set on embeddings in %s, with %s decoding. %s computes in float32, from the "
            "pixels that you give it, so its flag rate may differ a little.",
            *(network["precision"], network.get("decoding", "exact"), file.name),
        )


def _difference(scores: Array, verdicts: Sequence[Verdict]) -> float:
    expected = np.array([verdict.score for verdict in verdicts])
    return float(np.max(np.abs(scores - expected) / np.maximum(np.abs(expected), 1)))


def _run(content: bytes, pixels: Array, model: str) -> list[Array]:
    """Run one image alone and the rest together, since a conversion may have fixed the batch size."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        parts = [session.run(None, {"image": batch}) for batch in (pixels[:1], pixels[1:]) if len(batch)]
    except Exception as error:  # its errors have no common base
        raise InputError(
            f"{model} cannot be converted to ONNX: ONNX Runtime cannot run the result. {first_line(error)}"
        ) from None
    return [np.concatenate(output) for output in zip(*parts, strict=True)]


def _real_images(study: Study | None, backbone: Mapping[str, Any]) -> tuple[list[Image.Image], str]:
    """Some of the study's images, or else crops of scikit-learn's two photos, and which those are."""
    if study and (images := _study_images(study, backbone)):
        return images, f"{len(images)} of the study's images"
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    crops = [photo[100:, columns] for photo in photos for columns in spans(photo.shape[1], 320)]
    described = "two sample photos and their crops, since the study's images are not at hand"
    return [Image.fromarray(pixels) for pixels in (*photos, *crops)], described


def _study_images(study: Study, backbone: Mapping[str, Any]) -> list[Image.Image]:
    """Evenly spaced readable images of val, or of train if val is held out of that."""
    options = study.val if study.val and study.val.path else study.train
    if options is None:
        return []
    try:
        listing = read_dataset(options, needs_labels=False, digests=False).replace(
            decoding=decoding_of(backbone)
        )
    except InputError:
        return []
    images = []
    for row in np.unique(np.linspace(0, len(listing) - 1, _CHECKED_IMAGES).astype(int)):
        with contextlib.suppress(InputError):
            images.append(picture_of(listing, row).open(None))
    return images
