"""Converting a whole detector, from uint8 pixels to verdicts, into `detector.onnx`.

The file is written only once ONNX Runtime has given the same scores as the Python detector.
"""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.arrays import Array, spans
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.module import FewShotScore, FusedScore, MahalanobisScore
from farfield.errors import InputError, explain
from farfield.features.data.options import Decoding
from farfield.features.data.reader import read_dataset
from farfield.features.extraction.chunks import split_into_chunks, undigested_images
from farfield.features.extraction.devices import computing_in
from farfield.features.extraction.transforms import (
    Preprocessing,
    Transform,
    read_preprocessing,
)
from farfield.study import Study

log = logging.getLogger(__name__)

TOLERANCE = 1e-3  # of max(|score|, 1)
_CHECKED_IMAGES = 16
OUTPUTS = ("score", "p_value", "is_ood", "nearest_class")
_OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_MAX_MEAN_LEVELS = 0.5  # torch and Pillow round their resizes differently, but only on a few pixels
_PROBE_SHAPES = ((301, 403), (414, 290), (300, 391), (300, 306))  # whose margins round in each way


def write_onnx(detector: Detector, file: Path, study: Study | None) -> None:
    """Convert the detector, check it on some of the `study`'s images, and log how far the two differ."""
    identity = detector.backbone.identity
    preprocessing = checked_preprocessing(detector.load_network().transform, identity.architecture)
    module = PixelsToVerdicts(detector, Normalise(preprocessing))
    images, described = _real_images(study, detector.backbone.decoding)
    log.info("Converting %s to ONNX.", detector.card.model)
    content = _convert(detector, module, preprocessing)
    pixels = np.stack([resize_and_crop(preprocessing, image) for image in images])
    scores, _, is_ood, _ = _run(content, pixels, detector.card.model)

    with torch.no_grad(), computing_in("float32", torch.device("cpu")):
        layers = [rows.numpy() for rows in module.embedder(module.normalise(torch.tensor(pixels)))]
    on_pixels = _difference(scores, detector.verdicts(layers))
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
    if identity.precision != "float32" or identity.decoding != "exact":
        log.warning(
            "The threshold was set on embeddings in %s, with %s decoding. %s computes in float32, from the "
            "pixels that you give it, so its flag rate may differ a little.",
            *(identity.precision, identity.decoding, file.name),
        )


def _difference(scores: Array, verdicts: Sequence[Verdict]) -> float:
    """Return the largest difference between two sets of scores, as a share of max(|score|, 1)."""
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
            f"{model} cannot be converted to ONNX: ONNX Runtime cannot run the result. {_first_line(error)}"
        ) from None
    return [np.concatenate(output) for output in zip(*parts, strict=True)]


def _real_images(study: Study | None, decoding: Decoding) -> tuple[list[Image.Image], str]:
    """Open some of the study's images, or else scikit-learn's two photos. Also say in words which."""
    if study and (images := _study_images(study, decoding)):
        return images, f"{len(images)} of the study's images"
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    crops = [photo[100:, columns] for photo in photos for columns in spans(photo.shape[1], 320)]
    described = "two sample photos and their crops, since the study's images are not at hand"
    return [Image.fromarray(pixels) for pixels in (*photos, *crops)], described


def _study_images(study: Study, decoding: Decoding) -> list[Image.Image]:
    """Open evenly spaced readable images of val, or of train if val is held out of that."""
    options = study.val if study.val and study.val.path else study.train
    if options is None:
        return []
    try:
        listing = read_dataset(options, needs_labels=False, digests=False).replace(decoding=decoding)
    except InputError:
        return []
    sample = listing.take(np.unique(np.linspace(0, len(listing) - 1, _CHECKED_IMAGES).astype(int)))
    images = []
    for chunk in split_into_chunks(undigested_images(sample), 1):
        with contextlib.suppress(InputError):
            images += [picture.open(None) for picture in chunk.values()]
    return images


class PixelsToVerdicts(nn.Module):
    """The module that the file holds. The network runs in float32, and the detector in float64."""

    threshold: Tensor
    calibration: Tensor
    p_values: Tensor

    def __init__(self, detector: Detector, normalise: "Normalise") -> None:
        super().__init__()
        module, scores = detector.module(), detector.threshold.scores
        assert module.embedder and isinstance(module.scorer, MahalanobisScore | FusedScore | FewShotScore)
        self.normalise, self.embedder, self.scorer = normalise, module.embedder, module.scorer
        self._has_classes = bool(detector.card.classes)
        self.register_buffer("threshold", module.threshold)
        self.register_buffer("calibration", torch.tensor(scores))
        self.register_buffer("p_values", torch.tensor(np.arange(1, len(scores) + 2) / (len(scores) + 1)))
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layers = self.embedder(self.normalise(image))
        score, nearest = self.scorer(*layers), self.scorer.nearest_class(layers[0])
        as_low = (self.calibration <= score[:, None]).sum(1)
        is_ood = ~(score >= self.threshold)  # so that a NaN is rejected
        return score, self.p_values[as_low], is_ood, nearest if self._has_classes else nearest - 1


def _convert(detector: Detector, module: PixelsToVerdicts, preprocessing: Preprocessing) -> bytes:
    """Trace the module, and return the content of `detector.onnx`."""
    refusal = f"{detector.card.model} cannot be converted to ONNX"
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > _MAX_BYTES:
        raise InputError(f"{refusal}: it has {size / 2**30:.1f} GiB of weights, and one file holds 2.")
    example = torch.zeros(2, preprocessing.crop.height, preprocessing.crop.width, 3, dtype=torch.uint8)
    try:
        with _quietly():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=["image"],
                output_names=OUTPUTS,
                dynamic_shapes=({0: "N"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"{refusal}. {_first_line(error.__cause__ or error)}") from None
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    onnx.helper.set_model_props(model, _metadata(detector, preprocessing))
    return bytes(model.SerializeToString())


def _first_line(error: BaseException) -> str:
    return explain(error).strip().splitlines()[0][:300]


def _metadata(detector: Detector, preprocessing: Preprocessing) -> dict[str, str]:
    """Collect what a user of the file needs to know, each value as JSON."""
    size, resample, crop = (
        preprocessing.resize.size,
        preprocessing.resize.resample.name.lower(),
        preprocessing.crop,
    )
    resize = f"to {size[0]} x {size[1]}" if isinstance(size, tuple) else f"the shorter side to {size}"
    values = {
        "resize": size,
        "resample": resample,
        "crop": [crop.height, crop.width],
        "crop_rounding": preprocessing.crop_rounding,
        "preprocessing": f"In RGB, resize {resize} with Pillow's {resample} filter, and crop the central "
        f"{crop.height} x {crop.width}. Sizes are height x width.",
        "classes": list(detector.card.classes),
        "threshold": detector.card.threshold,
        "exif_rotation": detector.backbone.decoding.exif_rotation,
        "pixel_range": detector.backbone.decoding.pixel_range,
        "detector": detector.describe(),
        "checksum": detector.checksum,
    }
    return {name: json.dumps(value) for name, value in values.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's warnings, and the pages of graph that it prints when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class Normalise(nn.Module):
    """From uint8 (N, H, W, 3) to what the network takes."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", preprocessing.normalisation.mean)
        self.register_buffer("std", preprocessing.normalisation.std)
        self._to_grey = preprocessing.is_grey

    def forward(self, image: Tensor) -> Tensor:
        values = image.permute(0, 3, 1, 2).float()
        if self._to_grey:
            values = (0.299 * values[:, :1] + 0.587 * values[:, 1:2] + 0.114 * values[:, 2:]).round()
        return (values / 255 - self.mean) / self.std


def checked_preprocessing(transform: Transform, architecture: str) -> Preprocessing:
    """Read a network's preprocessing, and check it against the transform on noise of several shapes."""
    preprocessing = read_preprocessing(transform)
    if preprocessing is None or not all(_agrees(preprocessing, transform, shape) for shape in _PROBE_SHAPES):
        raise InputError(
            f"{architecture} cannot be converted to ONNX: its preprocessing is not a resize, a centred "
            "crop to a fixed size and a normalisation, so the file could not describe it."
        )
    return preprocessing


def resize_and_crop(preprocessing: Preprocessing, image: Image.Image) -> Array:
    """Resize and crop an image into the ONNX model's input, a uint8 array (H, W, 3)."""
    image, crop = preprocessing.resize(image), preprocessing.crop
    halve = round if preprocessing.crop_rounding == "even" else int
    left, top = halve((image.width - crop.width) / 2), halve((image.height - crop.height) / 2)
    return np.asarray(image.crop((left, top, left + crop.width, top + crop.height)))


def _agrees(preprocessing: Preprocessing, transform: Transform, shape: tuple[int, int]) -> bool:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    pixels = torch.tensor(resize_and_crop(preprocessing, noise))
    expected, actual = transform(noise), Normalise(preprocessing)(pixels[None])[0]
    if expected.shape != actual.shape:
        return False
    return bool(
        ((actual - expected) * preprocessing.normalisation.std * 255).abs().mean() <= _MAX_MEAN_LEVELS
    )
