"""Finding the files that a study, a data set or a model names, so that no output replaces them."""

import os
from collections.abc import Iterator, Mapping

from pydantic import BaseModel

from farfield.study import Study

# A store guards its own files. A list's `root` is often the whole project, and its images are guarded anyway.
_NOT_INPUTS = ("store", "root")


def input_paths(*given: BaseModel | str | os.PathLike[str] | None) -> list[str]:
    """Return the absolute paths and patterns among these paths, and in these validated options."""
    paths: list[str] = []
    for item in filter(None, given):
        if isinstance(item, BaseModel):
            paths += _absolute_paths(item.model_dump())
            paths += input_paths(item.file) if isinstance(item, Study) else []
        else:
            paths.append(os.path.abspath(item))  # noqa: PTH100 (it also removes `..`)
    return paths


def _absolute_paths(value: object) -> Iterator[str]:
    """Yield the paths among some options. Validation made them absolute, so no list of names is needed."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name not in _NOT_INPUTS or isinstance(inner, Mapping):  # a data set may bear either name
                yield from _absolute_paths(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _absolute_paths(inner)
    elif isinstance(value, str) and value.startswith("/") and value.strip("/"):
        yield value
