"""Package attributes that are imported on first access."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def build_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for `package`.

    Args:
        package: the package's dotted name.
        modules: for each attribute name, the module that defines it, relative to `package`.
    """

    def import_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name], package), name)

    return import_attribute
