import pytest


@pytest.fixture
def without_syncing(monkeypatch):
    """Injected faults are raised in a living process, so syncing would only make them slow."""
    monkeypatch.setattr("os.fsync", lambda _: None)
