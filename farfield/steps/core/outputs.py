"""The base of what steps store. An output's fields are its stored names, so no name is spelt twice.

A plain field goes into the manifest's record. Arrays, tables and files are read when first asked for. A field
whose default is None is stored only if it has a value.
"""

import dataclasses
import functools
from dataclasses import MISSING, dataclass
from typing import Any, Literal, Self, dataclass_transform

from farfield._utils.hashing import Json
from farfield.storage.records import Recipe
from farfield.storage.store import Artifact, Named, Store


@dataclass(frozen=True)
class _Place:
    """Where a field is stored, and under which name if not its own."""

    kind: Literal["record", "array", "arrays", "table", "file", "setting"] = "record"
    name: str | None = None
    dimensions: tuple[str, ...] = ()


def recorded(*, name: str, default: Any = MISSING) -> Any:
    """Store a field in the manifest's record, under another name than its own."""
    return dataclasses.field(default=default, metadata={"place": _Place("record", name)})


def array(*dimensions: str, name: str | None = None, default: Any = MISSING) -> Any:
    """Store a field as a zarr array with named dimensions."""
    return dataclasses.field(default=default, metadata={"place": _Place("array", name, dimensions)})


def arrays(*, default: Any = MISSING) -> Any:
    """Store a dict as one zarr array for each item. The record lists their names."""
    return dataclasses.field(default=default, metadata={"place": _Place("arrays")})


def table(*, default: Any = MISSING) -> Any:
    """Store a DataFrame as Parquet."""
    return dataclasses.field(default=default, metadata={"place": _Place("table")})


def file(*, name: str) -> Any:
    """Store bytes as a file."""
    return dataclasses.field(metadata={"place": _Place("file", name)})


def setting(*, init: Literal[False] = False) -> Any:
    """Read a field from the step's setting of the same name. It is None if the step has none."""
    return dataclasses.field(default=None, init=init, metadata={"place": _Place("setting")})


@dataclass_transform(
    frozen_default=True,
    kw_only_default=True,
    field_specifiers=(recorded, array, arrays, table, file, setting),
)
class Output:
    """What a step returns. Subclasses become frozen, keyword-only dataclasses."""

    artifact: Artifact
    """Where it was loaded from."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        for field, _, _ in _stored_fields(cls):
            lazy = functools.cached_property(functools.partial(_read, field.name))
            lazy.__set_name__(cls, field.name)
            setattr(cls, field.name, lazy)

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        output = object.__new__(cls)
        object.__setattr__(output, "artifact", artifact)
        return output

    def save(self, store: Store, recipe: Recipe) -> None:
        named_arrays: dict[str, Named] = {}
        tables, files = {}, {}
        for field, name, place in _stored_fields(type(self)):
            if place.kind == "setting" or (value := getattr(self, field.name)) is None:
                continue
            if place.kind == "array":
                named_arrays[name] = place.dimensions, value
            elif place.kind == "arrays":
                for member, values in value.items():
                    named_arrays[member] = tuple(f"{member}_{axis}" for axis in range(values.ndim)), values
            elif place.kind == "table":
                tables[name] = value
            elif place.kind == "file":
                files[name] = value
        store.save(recipe, record=self.record(), arrays=named_arrays, tables=tables, files=files)

    def record(self) -> dict[str, Json]:
        """Return the fields that go into the manifest."""
        record = {}
        for field, name, place in _stored_fields(type(self)):
            if place.kind in ("record", "arrays"):
                value = getattr(self, field.name)
                if value is not None or field.default is not None:
                    record[name] = list(value) if place.kind == "arrays" else value
        return record


def _stored_fields(output: Any) -> list[tuple["dataclasses.Field[Any]", str, _Place]]:
    places = [(field, field.metadata.get("place", _Place())) for field in dataclasses.fields(output)]
    return [(field, place.name or field.name, place) for field, place in places]


@functools.cache
def _stored_field(output: Any, attribute: str) -> tuple["dataclasses.Field[Any]", str, _Place]:
    return next(item for item in _stored_fields(output) if item[0].name == attribute)


def _read(attribute: str, output: Any) -> Any:
    field, name, place = _stored_field(output.__class__, attribute)
    artifact, required = output.artifact, field.default is MISSING
    match place.kind:
        case "record" if required or name in artifact.record:
            return artifact.record[name]
        case "array" if required or artifact.has_array(name):
            return artifact.array(name)[:]
        case "arrays" if required or name in artifact.record:
            return {member: artifact.array(member)[:] for member in artifact.record[name]}
        case "table" if required or f"{name}.parquet" in artifact.manifest.files:
            return artifact.table(name)
        case "file":
            return artifact.read(name)
        case "setting":
            return artifact.manifest.recipe.settings.get(name)
    return field.default
