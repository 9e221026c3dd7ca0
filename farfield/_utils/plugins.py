"""Users' own code, named as `module:name`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

from farfield._utils.hashing import digest_bytes, digest_file
from farfield.errors import InputError, suggestion


def source_file(reference: str, folder: str | None) -> str:
    """Find the module's file, in `folder` and then among installed packages, without running it."""
    module, colon, attribute = reference.partition(":")
    if not (colon and attribute.isidentifier() and all(part.isidentifier() for part in module.split("."))):
        raise InputError(f"{reference!r} must have the form module:name, as in my_code:build.")
    top, *inner = module.split(".")
    importlib.invalidate_caches()
    spec = importlib.machinery.PathFinder.find_spec(top, [folder]) if folder else None
    spec = spec or importlib.util.find_spec(top)
    base = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))) if spec else Path(top)
    target = base.joinpath(*inner)
    for file in (target / "__init__.py", target.with_suffix(".py")) if spec else ():
        if file.is_file():
            return str(file)
    raise InputError(
        f"Cannot find the module {module!r} of {reference!r}, in {folder} or among installed ones."
    )


def source_digest(reference: str, folder: str | None) -> str:
    """Compute the digest of the module's file, in hexadecimal."""
    return digest_file(source_file(reference, folder)).hex()


def load_plugin(reference: str, folder: str | None, digest: str | None = None) -> Any:
    """Import the named object from its file as it is now, even if an older version was imported.

    With a `digest`, a file that no longer has it is refused.
    """
    name, _, attribute = reference.partition(":")
    file = source_file(reference, folder)
    source = Path(file).read_bytes()
    current = digest_bytes(source).hex()
    if digest and current != digest:
        raise InputError(f"{file} changed after the run was planned. Run again to take it in.")
    if folder and folder not in sys.path:
        sys.path.append(folder)
    module = sys.modules.get(name)
    if getattr(module, "__farfield_digest__", None) != current:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(source, file, "exec"), vars(module))  # not the loader, whose bytecode may be stale
        vars(module)["__farfield_digest__"] = current
    if not hasattr(module, attribute):
        raise InputError(f"{file} has no {attribute!r}. {suggestion(attribute, dir(module))}")
    return getattr(module, attribute)
