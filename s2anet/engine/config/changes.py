"""Compares a resumed run's config with the config stored in its checkpoint."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from s2anet.engine.converters.stored_config import Unreadable, parse_config
from s2anet.utils.nested import flatten_config

# These fields describe how a run is started, not what it trains.
LAUNCH_FIELDS = ("resume", "load_from", "finetune", "lineage", "work_dir", "launcher")
LEARNING_RATE_FIELDS = ("optim_wrapper", "param_scheduler", "auto_scale_lr")
# These keys still take effect when only the run's last validation remains.
VALIDATION_KEY_PREFIXES = (
    *("val_", "test_", "model.test_cfg"),
    *("default_hooks", "env_cfg", "log_", "visualizer"),
)
UNSET = "unset"


def describe_changed_settings(cfg: Config, meta: Mapping[str, Any]) -> dict[str, str]:
    """Return "KEY from OLD to NEW" for each dotted key that differs in `meta["cfg"]` and `cfg`."""
    if not isinstance(meta.get("cfg"), str):
        return {}
    # Both are parsed from text, so that their values have the same types.
    old, new = (dict(flatten_config(parse_config(text))) for text in (meta["cfg"], cfg.pretty_text))
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in old | new}
    return {
        key: f"{key} from {old_value} to {new_value}"
        for key, (old_value, new_value) in pairs.items()
        if old_value != new_value and not isinstance(new_value, Unreadable)
        if key.partition(".")[0] not in LAUNCH_FIELDS
    }
