"""When an artifact or a run was made, and with which package versions. None of it enters a key."""

import functools
import importlib.metadata
import platform
from datetime import UTC, datetime

STAMP = r"\d{8}T\d{6}\.\d{6}Z"
"""A regular expression for what `now` returns."""

_PACKAGES = ("farfield", "numpy", "scipy", "zarr", "torch", "timm", "pillow")


def now() -> str:
    """Return the time in UTC, in a form that sorts and is safe in file names."""
    return format_time(datetime.now(UTC))


def format_time(time: datetime) -> str:
    return time.strftime("%Y%m%dT%H%M%S.%fZ")


def parse_time(stamp: str) -> datetime:
    return datetime.fromisoformat(stamp)


@functools.cache
def versions() -> dict[str, str]:
    """Return the installed versions of Python and of the packages that affect results."""
    installed = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            installed[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return installed
