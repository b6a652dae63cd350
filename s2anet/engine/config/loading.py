"""Reads a config file and applies options to it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from s2anet.compat.config_bases import find_config, install_import_hook
from s2anet.engine.config import translation
from s2anet.engine.config.custom_imports import import_custom_modules
from s2anet.engine.config.fields import describe_ignored_fields
from s2anet.errors import IgnoredSettingWarning, UserError
from s2anet.models.backbones.timm_backbone import TimmBackbone

MIN_BACKBONE_STRIDE = 4
# The keys of `model.backbone` that remain when `timm_backbone` replaces it.
PRESERVED_BACKBONE_KEYS = ("pretrained", "norm_eval", "drop_path_rate", "normalize_outputs")


def load_config(name_or_path: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Read a config and apply `options` to it.

    A file may inherit with `_base_ = "s2anet::NAME"` or `_base_ = "mmdet::DIRECTORY/NAME.py"`.
    A config of mmrotate, or of the S2A-Net authors' code, is translated.

    Args:
        name_or_path: a config file, or the name of a shipped config.
        options: values by dotted key, such as `{"tiling.size": 512}`.
    """
    path = find_config(name_or_path)
    install_import_hook()
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
        import_custom_modules(cfg)
    except UserError:
        raise
    except Exception as error:  # a config is a program, and may raise anything
        raise UserError(f"cannot read the config {path}: {error}") from error
    options = options or {}
    if translation.detect_lineage(cfg):
        source_options, options = translation.split_options(cfg, options)
        apply_options(cfg, source_options)
        cfg = translation.build_translated_config(cfg, source_options, options.get("data_root"))
    finalize_config(cfg, options)
    return cfg


def finalize_config(cfg: Config, options: Mapping[str, Any]) -> None:
    """Apply `options` to `cfg`, warn of each field that nothing reads, and resolve the backbone."""
    apply_options(cfg, options)
    for message in describe_ignored_fields(cfg, options):
        warnings.warn(IgnoredSettingWarning(message), stacklevel=3)
    if any(key.startswith("custom_imports") for key in options):
        import_custom_modules(cfg)
    _resolve_timm_backbone(cfg)


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Merge `options` into `cfg` one at a time, so that an error names the failing key."""
    # A `_delete_` is applied first, or it would remove the other options in its section.
    for key in sorted(options, key=lambda key: not key.endswith("._delete_")):
        try:
            cfg.merge_from_dict({key: options[key]})
        except (AssertionError, KeyError, TypeError) as error:
            raise UserError(f"cannot set the option {key}: {error}") from error


def reapply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Apply `options` again after a checkpoint has changed `cfg`, as they take precedence."""
    # A translated config's options use the source's key names.
    if not translation.get_source_config(cfg):
        apply_options(cfg, options)


def _resolve_timm_backbone(cfg: Config) -> None:
    """Apply `timm_backbone`, and match the neck and the normalization to a timm backbone."""
    model: Any = cfg.get("model") or {}
    if name := cfg.get("timm_backbone"):
        preserved = {k: v for k, v in model.backbone.items() if k in PRESERVED_BACKBONE_KEYS}
        model.backbone = {"type": "s2anet.TimmBackbone", **preserved, "name": str(name)}
    backbone: Any = model.get("backbone") or {}
    if backbone.get("type") != "s2anet.TimmBackbone" or "strides" in backbone:
        return
    strides = [MIN_BACKBONE_STRIDE << level for level in range(len(model.neck.in_channels))]
    with torch.device("meta"):
        module = TimmBackbone(backbone.get("name", ""), strides)
    backbone.strides, model.neck.in_channels = strides, module.channels
    for key in ("mean", "std"):
        values = module.network.pretrained_cfg[key]
        model.data_preprocessor[key] = [round(255 * value, 3) for value in values]
