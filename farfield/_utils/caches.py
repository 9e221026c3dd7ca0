"""The user's cache folder. Everything in it can be deleted."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    if chosen := os.environ.get("FARFIELD_CACHE"):
        return Path(chosen, name)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "farfield", name)
