"""Distinguishes s2anet's heads, and subclasses of them, from other mmdet models."""

from collections.abc import Mapping

from mmengine.config import Config
from mmengine.registry import MODELS

from s2anet.models.dense_heads.dense_head import DenseHead


def get_supported_head_type(cfg: Config) -> type[DenseHead] | None:
    """Return the class of `cfg.model.bbox_head`, or None if it is not a `DenseHead`."""
    head = cfg.model.get("module", cfg.model).get("bbox_head")
    head_type = head.get("type") if isinstance(head, Mapping) else None
    if isinstance(head_type, str):
        with MODELS.switch_scope_and_registry(cfg.get("default_scope") or "mmdet") as registry:
            head_type = registry.get(head_type)
    return head_type if isinstance(head_type, type) and issubclass(head_type, DenseHead) else None


def has_supported_head(cfg: Config) -> bool:
    """Return whether the head of `cfg.model` is a `DenseHead`."""
    return get_supported_head_type(cfg) is not None
