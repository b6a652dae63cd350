"""Lets a config inherit from `s2anet::NAME`, and from `mmdet::PATH` without pkg_resources.

mmengine supports a fixed list of packages and locates them through pkg_resources, which current
setuptools lacks. The start-up hook imports this module during mmengine's import.
"""

import difflib
from importlib.util import find_spec
from inspect import isfunction, signature
from pathlib import Path
from typing import Any

from s2anet.compat.imports import PatchingFinder, register_import_hook
from s2anet.errors import UserError

# The configs are inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "configs"
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = CONFIG_DIRECTORY.parents[1] / "configs"


def get_shipped_configs() -> dict[str, Path]:
    """Return the path of each config that ships with s2anet, by name."""
    return {path.stem: path for path in sorted(CONFIG_DIRECTORY.glob("[!_]*/*.py"))}


def find_config(name_or_path: str | Path) -> Path:
    """Return the file for `name_or_path`, which is a path or the name of a shipped config."""
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    paths, name = get_shipped_configs(), str(name_or_path).removesuffix(".py")
    if name in paths:
        return paths[name]
    matches = difflib.get_close_matches(name, paths, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"Shipped configs: {', '.join(paths)}."
    raise UserError(f"{name_or_path} is neither a file nor a shipped config. {hint}")


def _find_package_directory(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"the config inherits from {package}, which is not installed")
    return Path(spec.origin).parent


def _patch_get_cfg_path(module: Any) -> None:
    # This runs in every program that imports mmengine, so a changed method must not raise.
    original = getattr(getattr(module, "Config", None), "_get_cfg_path", None)
    if not isfunction(original) or original.__module__ == __name__:
        return
    if list(signature(original).parameters) != ["cfg_path", "filename"]:
        return
    lacks_pkg_resources = find_spec("pkg_resources") is None

    def get_cfg_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        """Return the file of the base `cfg_path`, and the registry scope of its types."""
        package, separator, name = cfg_path.partition("::")
        if separator and package == "s2anet":
            return str(find_config(name)), None
        if separator and lacks_pkg_resources:
            return str(_find_package_directory(package) / ".mim/configs" / name), package
        return original(cfg_path, filename)

    module.Config._get_cfg_path = staticmethod(get_cfg_path)


# Used by s2anet_mmcv.pth.
FINDER = PatchingFinder("mmengine.config.config", _patch_get_cfg_path)


def install_import_hook() -> None:
    """Apply the patch without the start-up hook, which may be disabled."""
    register_import_hook(FINDER.module_name, FINDER.patch)
