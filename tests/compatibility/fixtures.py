"""Opening what the fixtures hold."""

import json
import shutil

import farfield
from support import ROOT


def unpack(name, folder):
    shutil.unpack_archive(ROOT / f"tests/fixtures/{name}.tar.xz", folder, filter="data")
    return folder


def has_factory(export):
    return json.loads((export / "detector.json").read_text())["backbone"]["source"]["kind"] == "factory"


def load_export(export):
    """Load an export. Only one with a factory is trusted, so the others must load without."""
    return farfield.load_detector(export, trust_code=has_factory(export))
