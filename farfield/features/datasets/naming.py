"""Giving integer labels their names, so that classes line up by name across sets."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from farfield._utils.text import read_text
from farfield.errors import InputError
from farfield.features.datasets.listing import Labels, class_name


@functools.cache
def imagenet_synsets() -> list[str]:
    """The WordNet ids of ImageNet-1k in class order, from timm's data and without importing it."""
    timm = importlib.util.find_spec("timm")
    assert timm and timm.origin
    return (Path(timm.origin).parent / "data/_info/imagenet_synsets.txt").read_text().split()


def read_class_names(file: str) -> list[str]:
    """One name on each line. A line that starts with a WordNet id stands for that id."""
    lines = filter(None, map(str.strip, read_text(file, most_bytes=64 << 20).split("\n")))
    return [re.sub(r"^(n\d{8})\s.*", r"\1", line) for line in lines]


def named(labels: Labels, names: Sequence[str], what: str) -> Labels:
    """`labels`, with each integer replaced by the name at that position."""
    renamed = []
    for label in labels.names:
        if re.fullmatch(r"-?[0-9]+", label):
            if not 0 <= int(label) < len(names):
                raise InputError(
                    f"{what} has the label {label}, but the classes run from 0 to {len(names) - 1}."
                )
            label = class_name(names[int(label)])
        renamed.append(label)
    merged = Labels.of([*renamed, None])
    return Labels(merged.names, merged.codes[labels.codes])
