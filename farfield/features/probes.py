"""What a factory's network computes on fixed images, which no digest of files can tell.

Each tensor is reduced to its norm and a count sketch: sums of its values under fixed random signs. The
distance between two sketches estimates that between their tensors, so rounding can be told from a change.
These rules decide stored probes, so they must not change. This module imports torch only to measure.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array
from farfield.features.networks.options import Feature

if TYPE_CHECKING:
    from torch import Tensor

    from farfield.features.networks.network import Network

Probes = Mapping[str, str]
"""The norm and the sketch of each layer's output, as numbers in a text, by the layer's name."""

_INPUT, _HEAD_INPUT, _OUTPUT = "(input)", "(input of the last linear layer)", "(output)"
_SHAPES = ((64, 80), (300, 260))
_SQUARES = tuple((side, side) for side in (32, 28, 64, 96, 128, 224, 256))
_SKETCH_SIZE = 8
_TOLERANCE = 1e-3  # of a tensor's norm. Another CPU's float32 differs by about 1e-6
_COARSE_TOLERANCE = 5e-2  # for a network that itself computes in 16 bits or fewer
_COARSE = "(coarse)"


def measure_probes(network: "Network") -> Probes:
    """Run a network that is on the CPU over the probe images, in float32 whatever the study's precision."""
    sketches = _sketch_layers(network, _SHAPES) or _sketch_layers(network, _SQUARES)
    return {name: " ".join(f"{value:.7g}" for value in sketch) for name, sketch in sketches.items()}


def probes_of(features: Iterable[Feature], probes: Probes) -> Probes:
    """Select the probes that bear on these features. Other layers may be rewritten freely."""
    names = (_INPUT, _HEAD_INPUT, _OUTPUT, _COARSE, *(feature.layer for feature in features))
    return {name: probes[name] for name in names if name is not None and name in probes}


def probes_agree(found: Probes, expected: Probes) -> bool:
    """Check that each expected probe was found again, but for rounding."""
    tolerance = _COARSE_TOLERANCE if _COARSE in expected else _TOLERANCE
    if not expected.keys() <= found.keys() or (_COARSE in found) != (_COARSE in expected):
        return False
    pairs = [[np.array(each[name].split(), float) for each in (found, expected)] for name in expected]
    return all(np.linalg.norm(new - old) <= tolerance * old[0] for new, old in pairs)


def _sketch_layers(network: "Network", shapes: Iterable[tuple[int, int]]) -> dict[str, Array]:
    """Sum each layer's sketches over the images of those shapes that the network accepts."""
    import torch

    from farfield.features.extraction.devices import computing_in, is_out_of_memory

    sums: dict[str, Array] = {}
    for shape in shapes:
        try:
            with torch.no_grad(), computing_in("float32", torch.device("cpu")):
                sketches = _sketch_pass(network, _image(*shape))
        except (RuntimeError, AssertionError, ValueError) as error:  # it takes only images of its own size
            if is_out_of_memory(error):
                raise
            continue
        sums |= {name: sums.get(name, 0) + sketch for name, sketch in sketches.items()}
    return sums


def _sketch_pass(network: "Network", image: Image.Image) -> dict[str, Array]:
    import torch
    from torch import Tensor, nn

    from farfield.features.networks.layout import watching

    layers, inputs = network.layers, network.transform(image)[None].clone()
    sketches = {_INPUT: _sketch(inputs)}

    def observe(name: str, arguments: Any, output: Any) -> None:
        if isinstance(layers[name], nn.Linear | nn.Conv2d) and arguments:
            sketches[_HEAD_INPUT] = _sketch(arguments[0])
        while isinstance(output, list | tuple | Mapping) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        if isinstance(output, Tensor) and not output.is_nested:
            sketches[name] = _sketch(output)
            is_narrow = output.is_quantized or output.dtype in (torch.float16, torch.bfloat16)
            if is_narrow or "quantized" in type(layers[name]).__module__:
                sketches[_COARSE] = np.zeros(1)

    with watching(network, observe):
        _, output = network.run(inputs)
    return sketches | {_OUTPUT: _sketch(output)}


def _sketch(tensor: "Tensor") -> Array:
    """Return a tensor's norm, followed by its count sketch."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    values = np.nan_to_num(dense.float().numpy(force=True).ravel(), posinf=0, neginf=0).astype(np.float64)
    values = np.pad(values, (0, -len(values) % _SKETCH_SIZE))
    signed = np.where(np.unpackbits(_noise(len(values) // 8)), values, -values)
    return np.array([np.sqrt(np.square(values).sum()), *signed.reshape(-1, _SKETCH_SIZE).sum(0)])


def _image(height: int, width: int) -> Image.Image:
    """Draw patches of colour under fine noise, which differ after any resize, crop or flip."""
    patches = _noise(5 * 5 * 3).reshape(5, 5, 3) // 4 * 3
    rows, columns = np.arange(height) * 5 // height, np.arange(width) * 5 // width
    return Image.fromarray(
        patches[rows][:, columns] + _noise(height * width * 3).reshape(height, width, 3) // 4
    )


def _noise(count: int) -> Array:
    """Return bytes that look random, and that no version of NumPy changes."""
    return np.frombuffer(hashlib.shake_128(b"farfield").digest(count), np.uint8)
