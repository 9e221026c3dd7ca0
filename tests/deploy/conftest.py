import pytest

import farfield
from support import TINY, image_study


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A finished study of one tiny network, with `fused` and a rival."""
    study = image_study(tmp_path_factory.mktemp("small"), train=20, val=14)
    study.edit(models=[TINY | {"fuse": True}], detectors=["knn"]).run()
    return study


@pytest.fixture(scope="package")
def exported(small):
    """The folder of its `md` detector."""
    farfield.export(small.file, small.folder / "md", detector="md", beta=1)
    return small.folder / "md"
