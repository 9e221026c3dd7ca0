"""The errors that farfield raises on purpose. Each says what happened and what to change."""

import difflib
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class FarfieldError(Exception):
    """The base of every error that farfield raises on purpose."""


class InputError(FarfieldError, ValueError):
    """A study, a data set, a checkpoint or an argument is wrong."""


class UnknownNameError(InputError, KeyError):
    """A model, data set, detector or run was asked for that does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


class StoreError(FarfieldError):
    """The store cannot be read or written."""


class DamagedArtifactError(StoreError):
    """A stored file is missing or fails its checksum."""


class OutputError(FarfieldError, OSError):
    """A table, a page, features or an export could not be written. The earlier output is unchanged."""


class NotComputedError(FarfieldError):
    """A result was asked for that no run has produced."""


class TransientError(FarfieldError):
    """A temporary failure, such as a dropped connection. A step that raises it is retried."""


class ClusterLostError(FarfieldError):
    """No worker is left to do the work."""


class JobsFailedError(FarfieldError):
    """Some jobs of a batch failed, each for its own reason. `messages` has those by the jobs' keys."""

    def __init__(self, messages: Mapping[str, str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys(self.messages.values()))


class RunFailedError(FarfieldError):
    """Some steps failed. The others were published, and `record` says which are which."""

    def __init__(self, message: str, record: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.record = record or {}


RETRIED_ERRORS = (TransientError, ConnectionError, TimeoutError)
"""The errors after which a step is retried."""

RUN_WIDE_ERRORS = (StoreError, ClusterLostError, *RETRIED_ERRORS)
"""The errors that concern the whole run, and so must not be recorded as one model's failure."""


def abbreviate(items: Sequence[object], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` items, and add a count of the rest."""
    shown = separator.join(str(item) for item in items[:max_items])
    return shown if len(items) <= max_items else f"{shown}{separator}and {len(items) - max_items:,} more"


def pluralise(number: int, noun: str) -> str:
    """Format a count with its noun: `1 file`, `1,200 files`."""
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("copy"):
        return f"{number:,} {noun[:-1]}ies"
    return f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Write a sentence that suggests the nearest known name, or else lists the known names."""
    by_lower_case = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return (
        f"Choose from: {abbreviate(list(by_lower_case.values()), 20)}."
        if by_lower_case
        else "There are none."
    )


def require_known(kind: str, name: str, known: Iterable[str]) -> None:
    """Raise `UnknownNameError`, with a suggestion, unless `name` is known."""
    choices = list(known)
    if name not in choices:
        raise UnknownNameError(f"There is no {kind} named {name!r}. {suggestion(str(name), choices)}")


def require_posix(what: str) -> None:
    """Refuse, on Windows, what needs POSIX processes and file systems."""
    if sys.platform.startswith(("win32", "cygwin")) or platform.system() == "Windows":
        raise InputError(f"{what} does not work on Windows. Use WSL 2, or a Linux container.")


def explain(error: BaseException) -> str:
    """Format an error as one message. Another library's keeps its type, which is often half its meaning."""
    return str(error) if isinstance(error, FarfieldError) else f"{type(error).__name__}: {error}"
