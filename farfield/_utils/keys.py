"""Turning a dataclass into the settings of a key."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING

from farfield._utils.hashing import Json

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def keyed_fields(item: "DataclassInstance", always: Collection[str] = ()) -> dict[str, Json]:
    """The fields named in `always`, and the others only where they differ from their default.

    So a field can be added, with a default, without changing any stored key.
    """
    return {
        field.name: getattr(item, field.name)
        for field in dataclasses.fields(item)
        if field.name in always or getattr(item, field.name) != field.default
    }
