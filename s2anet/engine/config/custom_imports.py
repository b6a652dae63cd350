"""Imports the modules in a config's `custom_imports`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from mmengine.config import Config
from mmengine.registry import MODELS

from s2anet.errors import UserError


def get_custom_imports(cfg: Config) -> list[str]:
    """Return the module names in `cfg.custom_imports`."""
    names = (cfg.get("custom_imports") or {}).get("imports") or []
    return [names] if isinstance(names, str) else names


def import_custom_modules(cfg: Config) -> None:
    """Import `cfg.custom_imports`, also from the current directory and the config's directory."""
    import_module("s2anet.registry")
    for name in get_custom_imports(cfg):
        if name in sys.modules:
            continue
        directories = Path.cwd(), Path(cfg.filename or ".").absolute().parent
        sys.path += [directory for directory in map(str, directories) if directory not in sys.path]
        try:
            with _stub_mmrotate_registry():
                import_module(name)
        except ImportError as error:
            if not cfg.custom_imports.get("allow_failed_imports"):
                raise UserError(
                    f"custom_imports: cannot import {name} ({error}). The search covers the "
                    "current directory, the config's directory and PYTHONPATH."
                ) from error
    _register_mmrotate_models_in_mmdet()


@contextmanager
def _stub_mmrotate_registry() -> Iterator[None]:
    """Make `mmrotate.registry` an alias of `mmdet.registry` if mmrotate is not installed."""
    if find_spec("mmrotate"):
        yield
        return
    sys.modules["mmrotate.registry"] = import_module("mmdet.registry")
    sys.modules["mmrotate"] = ModuleType("mmrotate")
    try:
        yield
    finally:
        del sys.modules["mmrotate"], sys.modules["mmrotate.registry"]


def _register_mmrotate_models_in_mmdet() -> None:
    """Copy backbones and user classes from mmrotate's registry to mmdet's, which builds models."""
    if mmrotate_registry := MODELS.children.get("mmrotate"):
        mmdet_registry = import_module("mmdet.registry").MODELS
        for name, cls in mmrotate_registry.module_dict.items():
            is_user_class = not cls.__module__.startswith("mmrotate.")
            is_backbone = ".backbones." in cls.__module__
            if (is_user_class or is_backbone) and mmdet_registry.get(name) is None:
                mmdet_registry.register_module(name, module=cls)
