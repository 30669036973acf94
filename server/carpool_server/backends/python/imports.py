"""Imports a Python model's files so that two versions in one process never share a module.

Each load gets a package with a name of its own, whose path is the model's folder. Its modules
have their own `__import__`, so `import helpers` means that package's `helpers` whenever and on
whichever thread it runs.

`pickle` and `importlib.import_module` look for plain names in `sys.modules`, which the whole
process shares. They find a stand-in, which forwards to the model that the thread is working for.
"""

import builtins
import importlib
import importlib.util
import itertools
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import partial
from importlib import machinery
from importlib.abc import Loader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from carpool_server.backends.options import Frozen

active_package: ContextVar["ModelPackage | None"] = ContextVar("active_package", default=None)

_packages: dict[str, "ModelPackage"] = {}
_serial_numbers = itertools.count()


class ModelPackage:
    """The modules in one model's folder, from one load until `close`."""

    def __init__(self, folder: Path, frozen: Frozen | None = None) -> None:
        self.name = f"_carpool_model_{next(_serial_numbers)}"
        self.folder = folder
        self.stand_ins: set[str] = set()
        self._is_local: dict[str, bool] = {}
        self.frozen = frozen
        self._loader = partial(
            _SourceLoader, {**vars(builtins), "__import__": self._import}, frozen
        )
        spec = machinery.ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[self.name] = importlib.util.module_from_spec(spec)
        _packages[self.name] = self

    def import_file(self, filename: str) -> ModuleType:
        """Runs a file of the folder, whose name need not be one that `import` could find."""
        path = self.folder / filename
        name = f"{self.name}.{path.stem.replace('.', '_')}"
        loader = self._loader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def find_spec(self, name: str, folders: Sequence[str]) -> machinery.ModuleSpec | None:
        loaders: list[Any] = [
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (self._loader, machinery.SOURCE_SUFFIXES),
        ]
        specs = (machinery.FileFinder(folder, *loaders).find_spec(name) for folder in folders)
        return next(filter(None, specs), None)

    def provides(self, name: str) -> bool:
        """Whether `import name` means a file of the model's, by the rule for a script's folder."""
        top = name.partition(".")[0]
        if top not in self._is_local:
            spec = self.find_spec(top, [str(self.folder)])
            # A folder without __init__.py, such as onnx/, does not hide an installed package.
            self._is_local[top] = spec is not None and bool(spec.loader or not _is_installed(top))
        return self._is_local[top]

    def close(self) -> None:
        _packages.pop(self.name, None)
        still_used = {name for other in list(_packages.values()) for name in other.stand_ins}
        for name in list(sys.modules):
            if name.partition(".")[0] == self.name or name in self.stand_ins - still_used:
                sys.modules.pop(name, None)

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        # Only C code, such as pickle's, passes an empty list. It then reads `sys.modules[name]`.
        if level or fromlist == [] or not self.provides(name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{name.partition('.')[0]}"]


@contextmanager
def working_for(package: ModelPackage | None) -> Iterator[None]:
    token = active_package.set(package)
    try:
        yield
    finally:
        active_package.reset(token)


class _SourceLoader(machinery.SourceFileLoader):
    def __init__(
        self, model_builtins: dict[str, Any], frozen: Frozen | None, fullname: str, path: str
    ) -> None:
        super().__init__(fullname, path)
        self._builtins = model_builtins
        self._frozen = frozen

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would litter the folder, and misses an edit made within the same second.
        source = self.get_data(self.path)
        if self._frozen is None:
            return self.source_to_code(source, self.path)
        original = self._frozen.as_original(self.path)
        if self._frozen.is_newer(self.path):
            # Not an ImportError, which the model might take for a missing option and carry on.
            raise RuntimeError(f"{original} has changed since this version was loaded")
        code = self.source_to_code(source, original)
        # Tracebacks name the user's file, but must quote what is running. With no time, it stays.
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
        linecache.cache[original] = (len(source), None, lines, original)
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class _PackageFinder:
    """Comes first, so that a model's modules get its loader."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        package = _packages.get(name.partition(".")[0])
        return package.find_spec(name, path) if package and path else None


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        package = active_package.get()
        if package is None or not package.provides(self.__name__):
            raise AttributeError(
                f"{self.__name__!r} belongs to a model that this thread is not working for; "
                "use an import statement"
            )
        package.stand_ins.add(self.__name__)
        return getattr(importlib.import_module(f"{package.name}.{self.__name__}"), attribute)


class _StandInFinder(Loader):
    """Comes last, so that a stand-in never hides an installed package from other code."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        package = active_package.get()
        if (
            package
            and package.provides(name)
            and importlib.util.find_spec(f"{package.name}.{name}")
        ):
            package.stand_ins.add(name)
            return machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        module = _StandIn(spec.name)
        module.__path__ = []  # Not forwarded, or its submodules would be found and shared.
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code of its own."""


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return not isinstance(sys.modules[name], _StandIn)
    # In an empty context no model is active, so the search cannot end at a stand-in.
    spec = Context().run(importlib.util.find_spec, name)
    return spec is not None and spec.origin is not None


sys.meta_path.insert(0, _PackageFinder())
sys.meta_path.append(_StandInFinder())
