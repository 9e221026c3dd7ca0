import gc
import os
import posix
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from services import SharedPrefectServer
from support import ROOT, embedding_study, image_study

# Before anything imports prefect or reads the cache: tests must not touch the user's own.
_HOME = tempfile.TemporaryDirectory(prefix="farfield-tests-")
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[_name]
os.environ |= {
    "FARFIELD_CACHE": f"{_HOME.name}/cache",
    "PREFECT_HOME": f"{_HOME.name}/prefect",
    "DO_NOT_TRACK": "1",
    # Prefect's own intervals are 5 or 10 seconds. It rounds some down to whole seconds, and spins on 0.
    "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
}

_STARTUP = str(ROOT / "tests/startup")
runpy.run_path(f"{_STARTUP}/sitecustomize.py")
sys.path.append(_STARTUP)  # farfield gives its children this process's path
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))

# These start first, so that no worker is left with a long file at the end. The second needs no Prefect
# server, and so keeps a core busy while the first sets one up.
_LONGEST_FILES = (
    "flows/test_schedules.py",
    "storage/test_faults.py",
    "flows/test_clusters.py",
    "flows/test_prefect.py",
    "compatibility/test_release.py",
    "docs/test_docs.py",
    "docs/test_notebook.py",
    "steps/test_safety.py",
    "storage/test_thinning.py",
    "steps/test_plugin_detectors.py",
    "deploy/test_onnx.py",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    rank = {ROOT / "tests" / name: number for number, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path, len(rank)))
    gc.freeze()  # all is imported by now, and need not be scanned for cycles again


@pytest.fixture
def real_fsync(monkeypatch):
    """Sync files as the product does, for the tests of durability."""
    monkeypatch.setattr(os, "fsync", posix.fsync)


@pytest.fixture
def open_page():
    """Open an HTML file in Chromium. The test fails if a page logs, raises or fetches anything."""
    from playwright.sync_api import sync_playwright

    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page, trouble, requests = playwright.chromium.launch(executable_path=browser).new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda item: trouble.append(item))
        page.on("request", lambda request: requests.append(request.url))
        opened = set()

        def open_file(file):
            opened.add(file.as_uri())
            page.goto(file.as_uri())
            return page

        yield open_file
    assert not trouble and {url for url in requests if not url.startswith(("data:", "blob:"))} == opened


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


@pytest.fixture(scope="session")
def session_folder(tmp_path_factory):
    """A folder that all of xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def migrated_home(session_folder):
    """A Prefect home to copy, since migrating a database doubles a server's start-up time.

    farfield's own server makes it from nothing, as in a user's first run.
    """
    from farfield.flows.prefect.server import prefect_api

    home = session_folder / "migrated-prefect"
    with FileLock(home.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not home.exists():
            patch.setenv("PREFECT_HOME", str(unfinished := Path(tempfile.mkdtemp(dir=session_folder))))
            with prefect_api() as connect, connect():
                pass
            unfinished.rename(home)
    return home


@pytest.fixture
def prefect_home(migrated_home, tmp_path_factory, monkeypatch):
    """A migrated database, for a test in which farfield starts a server of its own."""
    home = shutil.copytree(migrated_home, tmp_path_factory.mktemp("prefect") / "home")
    monkeypatch.setenv("PREFECT_HOME", str(home))


@pytest.fixture(scope="session")
def shared_server(session_folder, migrated_home):
    server = SharedPrefectServer(session_folder, migrated_home)
    yield server
    server.stop_if_started_here()


@pytest.fixture
def api(shared_server):
    """The variables that point a process at the session's Prefect server. Other tests use it meanwhile."""
    with shared_server.use() as environment:
        yield environment


@pytest.fixture
def api_with_password_in_url(api):
    return {"PREFECT_API_URL": api["PREFECT_API_URL"].replace("//", "//me:open%2Fsesame@")}
