"""Chooses the batch size, and scales the learning rate with it."""

import math

from mmengine.config import Config

AUTO_BATCH_SIZE = "auto"
GPU_BATCH_SIZE = 16


def choose_batch_size(cfg: Config, is_for_gpu: bool) -> int:
    """Resolve `batch_size="auto"`: 16 if `is_for_gpu`, else the base batch size of `cfg`."""
    return GPU_BATCH_SIZE if is_for_gpu else cfg.get("auto_scale_lr", {}).get("base_batch_size", 1)


def compute_lr_factor(optimizer_type: str, batch_ratio: float) -> float:
    """Return the learning rate's factor for a batch that is `batch_ratio` times as large.

    It is the square root of `batch_ratio` if `optimizer_type` is Adam or Muon, else `batch_ratio`.
    """
    is_adaptive = any(name in optimizer_type for name in ("Adam", "Muon"))
    return math.sqrt(batch_ratio) if is_adaptive else batch_ratio
