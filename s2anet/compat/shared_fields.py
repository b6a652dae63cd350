"""Makes the top-level data fields of s2anet's configs available to OpenMMLab's entry points.

mmengine builds a dataset from its section alone. Therefore mmengine's `Runner.from_cfg` delegates
such a config to s2anet's runner, and a dataset that a tool builds directly uses the config that
was read last.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from s2anet.utils.nested import iter_nested

RUNNER_TYPE = "s2anet.Runner"
_latest_config: Config | None = None


def get_latest_config() -> Config | None:
    """Return the last config read from a file whose `runner_type` is s2anet's runner."""
    return _latest_config


def patch_config_and_runner() -> None:
    """Patch `Config.__init__` to record the config, and `Runner.from_cfg` to delegate."""
    original_init, original_from_cfg = Config.__init__, Runner.from_cfg.__func__

    @wraps(original_init)
    def init_and_record(self: Config, *args: Any, **kwargs: Any) -> None:
        global _latest_config
        original_init(self, *args, **kwargs)
        if self.filename and self.get("runner_type") == RUNNER_TYPE:
            _latest_config = self

    @wraps(original_from_cfg)
    def from_cfg(cls: type, cfg: Any) -> Runner:
        if cls is Runner and _needs_shared_fields(cfg):
            return RUNNERS.get(RUNNER_TYPE).from_cfg(cfg)
        return original_from_cfg(cls, cfg)

    Config.__init__, Runner.from_cfg = init_and_record, classmethod(from_cfg)


def _needs_shared_fields(cfg: Any) -> bool:
    if not isinstance(cfg, Config | Mapping) or cfg.get("runner_type") != RUNNER_TYPE:
        return False
    dataloaders = [cfg.get(f"{role}_dataloader") for role in ("train", "val", "test")]
    sections = (item for item in iter_nested(dataloaders) if isinstance(item, dict))
    datasets = [section for section in sections if section.get("type") == "s2anet.SceneDataset"]
    return bool(datasets) and not any("data_root" in dataset for dataset in datasets)
