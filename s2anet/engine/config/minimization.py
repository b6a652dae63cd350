"""Formats a config as its differences from the most similar shipped config."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from s2anet.compat.config_bases import get_shipped_configs
from s2anet.engine.config.fields import RUNNER_FIELDS, SHARED_FIELDS
from s2anet.structures.model_card import Settings


def format_minimal_config(cfg: Config) -> str:
    """Return the text of a config file that inherits from a shipped config and equals `cfg`."""
    target = _get_fields(cfg)
    overrides_by_base = {}
    for name, path in get_shipped_configs().items():
        if path.parent.name != "mmdet_examples":
            base = _get_fields(Config.fromfile(path, import_custom_modules=False))
            # A top-level field cannot be deleted, only set to None.
            overrides_by_base[name] = _compute_overrides(base, dict.fromkeys(base) | target)
    name, overrides = min(overrides_by_base.items(), key=lambda item: len(repr(item[1])))
    return f'_base_ = "s2anet::{name}"\n\n{Config(overrides).pretty_text if overrides else ""}'


def _get_fields(cfg: Config) -> Settings:
    """Return the fields of `cfg` that a run reads, without the helper variables."""
    valid_fields = RUNNER_FIELDS | SHARED_FIELDS
    return {k: v for k, v in cfg.to_dict().items() if k in valid_fields and v is not None}


def _compute_overrides(base: Mapping[str, Any], target: Mapping[str, Any]) -> Settings:
    overrides = {}
    for key, value in target.items():
        base_value = base.get(key)
        if key in base and _convert_tuples(base_value) == _convert_tuples(value):
            continue
        if isinstance(value, Mapping) and key in base:
            if isinstance(base_value, Mapping) and base_value and base_value.keys() <= value.keys():
                value = _compute_overrides(base_value, value)
            else:
                value = {"_delete_": True, **value}
        overrides[key] = value
    return overrides


def _convert_tuples(value: Any) -> Any:
    """Convert the tuples nested in `value` to lists."""
    if isinstance(value, Mapping):
        return {key: _convert_tuples(item) for key, item in value.items()}
    return list(map(_convert_tuples, value)) if isinstance(value, list | tuple) else value
