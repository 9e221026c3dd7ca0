import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from services import prefect_server
from support import embedding_study, image_study

# Before anything imports prefect or reads the cache: tests must not touch the user's own.
_HOME = tempfile.TemporaryDirectory(prefix="farfield-tests-")
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[_name]
os.environ |= {
    "FARFIELD_CACHE": f"{_HOME.name}/cache",
    "PREFECT_HOME": f"{_HOME.name}/prefect",
    "DO_NOT_TRACK": "1",
}

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def arrays(tmp_path):
    """A study of one precomputed model, not yet run."""
    return embedding_study(tmp_path)


@pytest.fixture
def images(tmp_path):
    """A study of one tiny network on small images, not yet run."""
    return image_study(tmp_path)


@pytest.fixture(scope="session")
def compared(tmp_path_factory):
    """A finished study of three precomputed models, for tests that only read."""
    study = embedding_study(tmp_path_factory.mktemp("compared"), models=3, logits=True)
    study.edit(betas=[-1, 0, 0.5, 1, 2], detectors=["knn"])
    study.run()
    return study


@pytest.fixture(scope="module")
def api():
    with prefect_server() as environment:
        yield environment
