"""An export of each format version from 2 scores as it did. Format 1 is in the store's fixture.

Run as a script, this writes the fixture of a new version. Old ones are never rewritten.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import farfield
from compatibility.fixtures import load_export, unpack
from farfield.deploy.folder import FORMAT
from support import ROOT, image_study

FACTORY = """
import torch
from torch import nn
from torchvision import transforms


def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Conv2d(6, 8, 3), nn.Tanh()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return network, transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
"""


def verdicts(folder):
    return load_export(folder / "detector").score(sorted(folder.glob("*.png")))


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_an_export_scores_as_it_did(version, tmp_path):
    unpack(f"export-{version}", tmp_path)
    assert json.loads((tmp_path / "detector/detector.json").read_text())["format"] == version
    expected = json.loads((tmp_path / "verdicts.json").read_text())
    scored = verdicts(tmp_path)
    np.testing.assert_allclose(
        [verdict.score for verdict in scored], expected["scores"], rtol=1e-3, atol=1e-3
    )
    assert [verdict.is_ood for verdict in scored] == expected["flags"]


def write_fixture(scratch, folder):
    """A fused detector with a confidence and a pixel range, with ID, OOD and 12-bit images to score."""
    study = image_study(scratch, train=20, val=12)
    (scratch / "network.py").write_text(FACTORY)
    study.edit(models=[{"name": "mine", "factory": "network:build", "fuse": "1"}], betas=[0, 1])
    study.edit(**{name: {"path": f"data/{name}", "pixel_range": [0, 4095]} for name in ("train", "val")})
    study.edit(ood=None, shrinkage=0.2).run()  # so that no thin direction magnifies a CPU's rounding
    folder.mkdir()
    farfield.export(
        study.file, folder / "detector", detector="fused", accept=0.8, confidence=0.9, weights=True
    )
    for name in ("val/cat", "val/owl", "odd/fern"):
        shutil.copy(min(scratch.glob(f"data/{name}/*")), folder / f"{Path(name).name}.png")
    Image.fromarray(np.arange(0, 4096, 16, np.uint16).reshape(16, 16)).save(folder / "twelve-bit.png")
    scored = verdicts(folder)
    expected = {"scores": [item.score for item in scored], "flags": [item.is_ood for item in scored]}
    (folder / "verdicts.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_fixture(Path(temporary), Path(temporary, "fixture"))
        shutil.make_archive(
            str(ROOT / f"tests/fixtures/export-{FORMAT}"), "xztar", Path(temporary, "fixture")
        )
