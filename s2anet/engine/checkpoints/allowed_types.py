"""Restricts the types that a config stored in a checkpoint can build.

mmengine treats an unregistered `type` as a name to import and call, and some registered classes
pass their arguments to `eval`. A stored config may therefore build only network components.
"""

from importlib import import_module
from typing import Any

from mmengine.registry import MODELS, TASK_UTILS

from s2anet.utils.nested import iter_nested

ALLOWED_MODULE_PREFIXES = (
    *("torch.nn.", "mmcv.cnn.bricks.", "mmcv.ops.", "mmengine.model.base_module"),
    *("mmdet.models.backbones.", "mmdet.models.necks.", "mmdet.models.layers."),
    *("mmdet.models.losses.", "mmdet.models.data_preprocessors.data_preprocessor"),
    *("mmdet.models.detectors.single_stage", "s2anet.models.", "s2anet.layers."),
)
# These keys would download weights that the checkpoint overwrites, or import a package.
DROPPED_KEYS = ("init_cfg", "pretrained", "_scope_")


def strip_initialization(settings: Any) -> Any:
    """Return a copy of `settings` without `DROPPED_KEYS`, and with BN in place of SyncBN."""
    if isinstance(settings, list | tuple):
        return type(settings)(map(strip_initialization, settings))
    if not isinstance(settings, dict):
        return settings
    stripped = {k: strip_initialization(v) for k, v in settings.items() if k not in DROPPED_KEYS}
    return stripped | {"type": "BN"} if stripped.get("type") == "SyncBN" else stripped


def find_unsafe_types(settings: Any) -> list[str]:
    """Return each `type` nested in `settings` that is not an allowed network component."""
    sections = (item for item in iter_nested(settings) if isinstance(item, dict) and "type" in item)
    return [section["type"] for section in sections if not _is_allowed_type(section["type"])]


def _is_allowed_type(type_name: object) -> bool:
    scope, _, name = str(type_name).rpartition(".")
    if scope not in ("", "mmdet", "mmcv", "s2anet"):
        return False
    package = "s2anet" if scope == "s2anet" else "mmdet"
    import_module(f"{package}.models")
    registries = [MODELS.children[package], TASK_UTILS.children[package], MODELS]
    modules = [r.module_dict[name].__module__ for r in registries if name in r.module_dict]
    return bool(modules) and all(module.startswith(ALLOWED_MODULE_PREFIXES) for module in modules)
