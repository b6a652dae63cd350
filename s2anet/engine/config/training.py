"""Builds the config of a training run from a config file, options and flags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints.cards import get_tiling_policy
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.initial_checkpoint import load_initial_checkpoint
from s2anet.engine.config.input_mode import set_tiling
from s2anet.engine.config.loading import load_config
from s2anet.engine.config.lr_scaling import AUTO_BATCH_SIZE, choose_batch_size, compute_lr_factor
from s2anet.errors import UserError, check_exclusive, check_integer
from s2anet.structures.tiling_policy import MIN_INPUT_SIDE, UNLIMITED_SIDE


@dataclass(frozen=True)
class TrainingFlags:
    """The validated arguments of `s2anet.train` that each change several config fields."""

    minutes: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    size: int | None = None
    whole: int | None = None
    finetune: str | Path | None = None
    resume: bool | str | Path = False
    amp: bool = False
    auto_scale_lr: bool = False
    heading: bool | Sequence[str] | None = None
    teacher: str | Path | None = None

    def __post_init__(self) -> None:
        check_exclusive(minutes=self.minutes, epochs=self.epochs)
        check_exclusive(size=self.size, whole=self.whole)
        check_integer(1, epochs=self.epochs, batch_size=self.batch_size)
        check_integer(MIN_INPUT_SIDE, size=self.size, whole=self.whole)


def build_train_config(
    config: str | Path, options: Mapping[str, Any], flags: TrainingFlags
) -> tuple[Config, Checkpoint | None]:
    """Load `config` and apply `options` and `flags`.

    Returns:
        The config, and the checkpoint that it resumes or starts from, if any.
    """
    cfg = load_config(config, options)
    if flags.minutes is not None:
        cfg.train_cfg.max_minutes = flags.minutes
    if flags.epochs:
        set_epochs(cfg, flags.epochs)
    if flags.batch_size:
        set_batch_size(cfg, flags.batch_size, flags.auto_scale_lr)
    if flags.size:
        set_input_size(cfg, flags.size)
    if flags.whole:
        resized = get_tiling_policy(cfg).with_resize((flags.whole, flags.whole))
        set_tiling(cfg, replace(resized, max_whole=UNLIMITED_SIDE))
    if flags.amp:
        cfg.optim_wrapper.type = "AmpOptimWrapper"
    if flags.auto_scale_lr:
        if "base_batch_size" not in cfg.get("auto_scale_lr", {}):
            raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config")
        cfg.auto_scale_lr.enable = True
    if flags.heading is not None:
        cfg.heading = flags.heading
    if flags.teacher is not None:
        hook = {"type": "s2anet.DistillationHook", "teacher": str(flags.teacher)}
        cfg.merge_from_dict({"default_hooks.distillation": hook})
    if flags.finetune:
        cfg.load_from, cfg.finetune = str(flags.finetune), True
    if flags.resume in (True, "auto"):
        cfg.resume = "auto"
    elif flags.resume:
        cfg.resume, cfg.load_from = True, str(flags.resume)
    checkpoint = load_initial_checkpoint(cfg, options)
    has_length = flags.minutes or flags.epochs or "train_cfg.max_minutes" in options
    if checkpoint and cfg.get("resume") and not has_length:
        _restore_time_limit(cfg, checkpoint)
    return cfg, checkpoint


def set_epochs(cfg: Config, epochs: int) -> None:
    """Set the length of `cfg` to `epochs`, and rescale its epoch-based schedulers to match."""
    if cfg.train_cfg.get("max_minutes"):
        cfg.train_cfg.setdefault("max_epochs", 1)
    if "max_epochs" not in cfg.train_cfg:
        raise UserError("--epochs needs a config that trains by epochs")
    cfg.train_cfg.pop("max_minutes", None)
    scale, cfg.train_cfg.max_epochs = epochs / cfg.train_cfg.max_epochs, epochs
    schedulers = cfg.get("param_scheduler") or []
    for scheduler in schedulers if isinstance(schedulers, list) else [schedulers]:
        if not scheduler.get("by_epoch", True):
            continue
        for key in scheduler.keys() & {"begin", "end", "T_max"}:
            scheduler[key] = math.ceil(scheduler[key] * scale)
        if "milestones" in scheduler:
            scheduler["milestones"] = [math.ceil(m * scale) for m in scheduler["milestones"]]


def _restore_time_limit(cfg: Config, checkpoint: Checkpoint) -> None:
    """Copy `max_minutes` from the resumed `checkpoint`, or remove it if that run had none."""
    if clock := checkpoint.content["meta"].get("clock"):
        cfg.train_cfg.max_minutes = clock["minutes"]
    else:
        cfg.train_cfg.pop("max_minutes", None)


def set_batch_size(cfg: Config, size: int, defer_lr_scaling: bool) -> None:
    """Set the training batch size of `cfg` to `size`, and scale the learning rate to match.

    With `defer_lr_scaling`, the scaling is left to `auto_scale_lr`.
    """
    if cfg.train_dataloader.batch_size == AUTO_BATCH_SIZE:
        cfg.train_dataloader.batch_size = choose_batch_size(cfg, is_for_gpu=False)
    batch_ratio, cfg.train_dataloader.batch_size = size / cfg.train_dataloader.batch_size, size
    if defer_lr_scaling or cfg.get("auto_scale_lr", {}).get("enable"):
        return
    optimizer = cfg.optim_wrapper.optimizer
    optimizer.lr *= compute_lr_factor(optimizer.type, batch_ratio)
    if "base_batch_size" in cfg.get("auto_scale_lr", {}):  # keeps the saved config consistent
        cfg.auto_scale_lr.base_batch_size = round(cfg.auto_scale_lr.base_batch_size * batch_ratio)


def set_input_size(cfg: Config, size: int) -> None:
    """Set the tile size of `cfg` to `size` pixels, or the longer side if it resizes images."""
    policy = get_tiling_policy(cfg)
    if policy.resize:
        width, height = (round(side * size / max(policy.resize)) for side in policy.resize)
        set_tiling(cfg, policy.with_resize((width, height), policy.keep_ratio))
    else:
        set_tiling(cfg, policy.with_tiles(size))
