"""How urgent a note is. Its first word says so, so the rank is stored and shown with the text."""

from collections.abc import Iterable

SERIOUS = "Serious: "
"""Opens a note that can change what the figures mean."""
MINOR = "Minor: "
"""Opens a note that calls for no action. One without either word asks the reader to check something."""


def by_urgency(notes: Iterable[str]) -> list[str]:
    """Sort notes with the serious ones first and the minor ones last, and otherwise keep their order."""
    return sorted(notes, key=lambda note: note.startswith(MINOR) - note.startswith(SERIOUS))


def about(subject: str, note: str) -> str:
    """Put a subject in front of a note, after the word that ranks it."""
    rank = next(filter(note.startswith, (SERIOUS, MINOR)), "")
    return f"{rank}{subject}: {note.removeprefix(rank)}"
