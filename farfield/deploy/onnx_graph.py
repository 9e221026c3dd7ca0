"""Converting a whole detector, from uint8 pixels to verdicts, into one ONNX model."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from farfield.deploy.detector import Detector
from farfield.deploy.module import FusedScore, MahalanobisScore
from farfield.deploy.onnx_input import Framing, Normalise
from farfield.errors import InputError, explain

OUTPUTS = ("score", "p_value", "is_ood", "nearest_class")
_OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


class PixelsToVerdicts(nn.Module):
    """What the file computes. The network runs in float32, and the detector in float64."""

    threshold: Tensor
    calibration: Tensor
    p_values: Tensor

    def __init__(self, detector: Detector, normalise: Normalise) -> None:
        super().__init__()
        module, scores = detector.module(), detector.threshold.scores
        assert module.embedder and isinstance(module.scorer, MahalanobisScore | FusedScore)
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


def convert(detector: Detector, module: PixelsToVerdicts, framing: Framing) -> bytes:
    """The content of `detector.onnx`."""
    refusal = f"{detector.card.model} cannot be converted to ONNX"
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > _MOST_BYTES:
        raise InputError(f"{refusal}: it has {size / 2**30:.1f} GiB of weights, and one file holds 2.")
    example = torch.zeros(2, framing.height, framing.width, 3, dtype=torch.uint8)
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
        raise InputError(f"{refusal}. {first_line(error.__cause__ or error)}") from None
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    onnx.helper.set_model_props(model, framing.metadata() | _metadata(detector))
    return bytes(model.SerializeToString())


def first_line(error: BaseException) -> str:
    return explain(error).strip().splitlines()[0][:300]


def _metadata(detector: Detector) -> dict[str, str]:
    card, backbone = detector.card, detector._described_backbone()
    values = {
        "classes": list(card.classes),
        "threshold": card.threshold,
        "exif_rotation": backbone["exif_rotation"],
        "pixel_range": backbone.get("pixel_range"),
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
