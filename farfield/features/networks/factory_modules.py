"""The Python modules that belong to one factory, kept apart from the caller's and from other factories'."""

import builtins
import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from farfield._utils.forks import TORCH_LOCK
from farfield._utils.plugins import load_plugin, source_file

_MARK = "__farfield_digest__"  # as on a plug-in's module, so that the loader pickles these by value too
_REGISTERED_TWICE = re.compile(r"already|multiple times|duplicate|twice", re.IGNORECASE)
_EXECUTED: dict[tuple[str, bytes], ModuleType] = {}
"""The last run of each module in this process, by its name and its source."""


class FactoryModules:
    """The modules in a factory's folder, or in any that it adds to `sys.path`, as one loading imported them.

    They keep their own names, which pickled networks and `importlib` need. So they enter `sys.modules` while
    the factory's code imports, and another factory's leave it.
    """

    def __init__(self, reference: str, folder: str | None) -> None:
        self._reference, self._folder = reference, folder
        self._name, _, self._function = reference.partition(":")
        file = Path(source_file(reference, folder))
        root = file.parents[self._name.count(".") + (file.name == "__init__.py")]
        self._is_installed = _holds_packages(root)
        self._folders = [str(root)] if not self._is_installed else [folder] if folder else []
        self._modules: dict[str, ModuleType] = {}
        self._outer_path: list[str] | None = None
        self._hidden: dict[str, ModuleType] = {}
        self.has_failed = False

    def function(self, digest: str) -> Any:
        """Import the factory, whose file has this digest. Call this, and the factory, within `active`."""
        if not self._is_installed:
            vars(importlib.import_module(self._name))[_MARK] = digest
        return load_plugin(self._reference, self._folder if self._is_installed else None, digest)

    def files(self) -> list[str]:
        """List the files of the modules that were imported so far."""
        return [file for module in self._modules.values() if (file := vars(module).get("__file__"))]

    def callers_module(self, name: str, source: bytes) -> ModuleType | None:
        """Return the caller's own module of this name, if its file holds this source."""
        module = self._hidden.get(name)
        file = getattr(module, "__file__", None)
        return module if file and Path(file).read_bytes() == source else None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make imports find these modules. They then stay, but for those whose names the caller has."""
        with TORCH_LOCK:
            if self._outer_path is not None:
                yield
                return
            self._hidden = hidden = self._hide_others()
            sys.modules.update(self._modules)
            self._outer_path = outer_path = list(sys.path)
            sys.path += [folder for folder in self._folders if folder not in outer_path]
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._folders = self._own_folders()
                sys.path[:] = [
                    entry for entry in sys.path if entry in outer_path or entry not in self._folders
                ]
                self._outer_path = None
                self._modules = {name: item for name, item in _imported() if _owner(item) is self}
                for name in self._modules:
                    if (top := name.partition(".")[0]) in hidden or self._caller_has_another(top):
                        del sys.modules[name]
                sys.modules.update(hidden)

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find one of the factory's modules, and leave any other to Python's own finders."""
        if path is None:
            spec = self._find_top_level(name)
        elif _owner(sys.modules.get(name.partition(".")[0])) is self:
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        if spec:
            spec.loader_state = self
            if spec.submodule_search_locations:  # a namespace package's would follow `sys.path`
                spec.submodule_search_locations = list(spec.submodule_search_locations)
            if spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _FreshLoader(name, spec.origin)
        return spec

    def import_late(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Do an `import` statement of these modules, which may stand in a transform or a forward pass."""
        is_relative = options.get("level") or (len(arguments) == 4 and arguments[3])
        module = sys.modules.get(name)
        is_library = module and not _owner(module) and not self._has(name.partition(".")[0])
        with contextlib.nullcontext() if is_library and not is_relative else self.active():
            return builtins.__import__(name, *arguments, **options)

    def _caller_has_another(self, name: str) -> bool:
        """Tell whether the caller's own `import` of one of these modules should find another file."""
        theirs, own = PathFinder.find_spec(name), self._modules.get(name)
        return bool(theirs and own and own.__spec__ and _folder_of(theirs) != _folder_of(own.__spec__))

    def _has(self, name: str) -> bool:
        return any(Path(folder, f"{name}{end}").exists() for folder in self._folders for end in ("", ".py"))

    def _own_folders(self) -> list[str]:
        """List its folder, and those that it has added to `sys.path`, but not an installed package's."""
        added = [entry for entry in sys.path if entry not in (self._outer_path or sys.path)]
        own = [entry for entry in added if not any(map(_holds_packages, Path(entry, "_").parents[:3]))]
        return list(dict.fromkeys([*own, *self._folders]))

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        """Find a name in the factory's folders. An installed module of that name comes first."""
        spec = PathFinder.find_spec(name, self._own_folders())
        if spec is None or name in ("__main__", "farfield") or _holds_packages(_folder_of(spec)):
            return None
        if name == self._name.partition(".")[0]:
            return spec
        other = PathFinder.find_spec(name, self._outer_path)
        is_installed = name in sys.stdlib_module_names or (other and _holds_packages(_folder_of(other)))
        is_plain_folder = spec.origin is None and any(
            (found := finder.find_spec(name, None)) and found.origin
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        return None if is_installed or is_plain_folder else spec

    def _hide_others(self) -> dict[str, ModuleType]:
        """Remove other factories' modules, and the caller's with the names of these. Return the latter."""
        for name, module in _imported():
            if _owner(module):
                del sys.modules[name]
        names = {file.name.removesuffix(".py") for folder in self._folders for file in Path(folder).glob("*")}
        own = {name for name in names & sys.modules.keys() if self._find_top_level(name)}
        own |= self._modules.keys()
        return {name: sys.modules.pop(name) for name, _ in _imported() if name.partition(".")[0] in own}


class _FreshLoader(SourceFileLoader):
    """Runs a module's source as it is now. Cached bytecode would miss an edit within one second.

    A module that registers something, such as a torch operator, cannot run twice in a process. If its source
    is unchanged, it gets the contents of its earlier run.
    """

    def exec_module(self, module: ModuleType) -> None:
        owner = _owner(module)
        assert owner
        vars(module).update({"__builtins__": vars(builtins) | {"__import__": owner.import_late}, _MARK: None})
        source = Path(self.path).read_bytes()
        try:
            exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            earlier = _EXECUTED.get((self.name, source)) or owner.callers_module(self.name, source)
            if earlier is None or owner.has_failed or not _REGISTERED_TWICE.search(str(error)):
                owner.has_failed = True  # so that no module that imports this one falls back either
                raise
            vars(module).update({name: item for name, item in vars(earlier).items() if name[:2] != "__"})
        _EXECUTED[self.name, source] = module


def _imported() -> list[tuple[str, ModuleType]]:
    return list(sys.modules.items())


def _owner(module: ModuleType | None) -> FactoryModules | None:
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    owner = getattr(spec, "loader_state", None)
    return owner if isinstance(owner, FactoryModules) else None


def _folder_of(spec: ModuleSpec) -> Path:
    """Return the entry of `sys.path` in which a top-level module lies."""
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).parent


def _holds_packages(folder: Path) -> bool:
    """Check whether packages are installed in a folder. Those are imported once, as usual."""
    return any(folder.glob("*.dist-info"))
