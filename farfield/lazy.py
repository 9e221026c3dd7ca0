"""Package attributes that import their module on first use, so that planning and queries start fast."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, homes: Mapping[str, str | None]) -> Callable[[str], Any]:
    """A module `__getattr__`. `homes` maps each name to its submodule, or to None if it is one itself."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name] or name}")
        return getattr(module, name) if homes[name] else module

    return find
