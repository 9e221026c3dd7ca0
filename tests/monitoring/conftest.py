import shutil

import pytest

import farfield
from support import image_study


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("fitted"), train=30, val=20).edit(keep_runs=1)
    study.run()
    farfield.export(study.file, study.folder / "detector", detector="md", beta=1, accept=0.9)
    return study.folder


@pytest.fixture
def project(fitted, tmp_path, monkeypatch):
    """The working folder, with a finished study and its export."""
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
