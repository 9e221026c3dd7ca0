"""Score images with only onnxruntime, NumPy and Pillow: python score_onnx.py detector.onnx IMAGE..."""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or ONNX Runtime reports its use

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
meta = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}


def pixels(file):
    image = Image.open(file)
    if meta["exif_rotation"]:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        black, white = meta["pixel_range"] or (0, 1 if image.mode == "F" else 65535)
        levels = (np.asarray(image, float).clip(black, white) - black) * (255 / (white - black))
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = meta["resize"]
    if isinstance(size, int):
        size = [size * side // min(image.size) for side in (image.height, image.width)]
    image = image.convert("RGB").resize(size[::-1], Image.Resampling[meta["resample"].upper()])
    height, width = meta["crop"]
    halve = round if meta["crop_rounding"] == "even" else int
    left, top = halve((image.width - width) / 2), halve((image.height - height) / 2)
    return np.asarray(image.crop((left, top, left + width, top + height)))


for file in sys.argv[2:]:
    outputs = session.run(None, {"image": pixels(file)[None]})
    score, p_value, is_ood, nearest = (output.item() for output in outputs)
    print(file, score, p_value, is_ood, meta["classes"][nearest] if nearest >= 0 else None, sep="\t")
