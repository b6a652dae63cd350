"""Import hooks that patch another package's module before any importer can use it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

ModulePatch = Callable[[Any], None]


class _PatchingLoader(SourceFileLoader):
    patch: ModulePatch

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.patch(module)


class PatchingFinder(MetaPathFinder):
    """A `sys.meta_path` finder that calls `patch` on the module `module_name` once it has run."""

    def __init__(self, module_name: str, patch: ModulePatch) -> None:
        self.module_name = module_name
        self.patch = patch

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname == self.module_name else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = loader = _PatchingLoader(fullname, spec.loader.path)
        loader.patch = self.patch
        return spec


def register_import_hook(module_name: str, patch: ModulePatch) -> None:
    """Call `patch` on the module `module_name` when it is imported, or now if it already is."""
    if module_name in sys.modules:
        patch(sys.modules[module_name])
    else:
        sys.meta_path.insert(0, PatchingFinder(module_name, patch))
