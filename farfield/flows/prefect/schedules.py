"""A served schedule, and what tells it apart from every other on the same Prefect server."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.hashing import JsonObject, digest_json

# The parameters of each flow that say what is served. The others may change from one start to the next.
_SUBJECT = {"refresh": ("study",), "monitor": ("detector", "folder", "store", "name")}


@dataclass(frozen=True)
class Schedule:
    """A flow of `pipeline`, with its parameters and times."""

    flow: str
    name: str
    cron: str
    timezone: str
    parameters: JsonObject

    @property
    def identity(self) -> str:
        """Digest what is served, where and by whom. Two machines may hold different projects at one path."""
        return digest_json([socket.gethostname(), os.getuid(), self.flow, self.subject(self.parameters)])[:10]

    @property
    def slug(self) -> str:
        """Return the name in characters that Prefect allows."""
        return "".join(character if character.isalnum() else "-" for character in self.name)

    def subject(self, parameters: JsonObject) -> list[str]:
        """Return what a deployment with these parameters serves, however its paths are spelt."""
        values = [str(parameters.get(name)) for name in _SUBJECT[self.flow]]
        return [_canonical(Path(value)) if Path(value).is_absolute() else value for value in values]


def _canonical(path: Path) -> str:
    # Two projects may link to one study file, whose relative paths then differ.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
