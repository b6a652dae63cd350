"""Checks that run before any tile is written, so that a config error fails early."""

import copy
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.datasets.overwrite_checks import (
    check_inputs_not_overwritten,
    isolate_output_directory,
    iter_scene_files,
)
from s2anet.engine.checkpointing import check_resumable
from s2anet.engine.checkpoints.cards import iter_pipelines
from s2anet.engine.config.build_errors import convert_config_errors
from s2anet.engine.config.config_files import get_source_files
from s2anet.engine.config.validation import check_custom_keys
from s2anet.engine.hooks.distillation import DistillationHook
from s2anet.engine.metrics import DOTAMetric
from s2anet.engine.work_dir import TEST_OUTPUT_NAMES
from s2anet.errors import UserError, format_suggestion
from s2anet.utils.filesystem import find_files
from s2anet.utils.nested import flatten_config, iter_nested

DUMMY_SCHEDULE = {"epoch_length": 1000, "end": 10**8}
MONITOR_KEYS = ("best_of", "save_best", "monitor")  # hook arguments that name a metric


def check_training(runner: Runner) -> None:
    """Build or check the parts of `runner` that mmengine builds only after the datasets."""
    cfg = runner.cfg
    check_output_paths(cfg, runner.dataset_index, "val")
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    check_custom_keys(cfg, runner.model)
    if runner.dataset_index:
        _validate_pipelines(cfg)
        _validate_lr_schedulers(cfg)
    if runner._resume and runner._initial_checkpoint:
        check_resumable(runner, runner._initial_checkpoint)
    for hook in runner.hooks:
        if isinstance(hook, DistillationHook):
            hook.load_teacher(runner)


def check_monitored_metrics(cfg: Config) -> None:
    """Raise `UserError` if a hook in `cfg` monitors a metric that validation does not compute.

    Only the metric names of `DOTAMetric` are known in advance.
    """
    evaluator = cfg.get("val_evaluator") or []
    metrics = evaluator if isinstance(evaluator, list) else [evaluator]
    if not metrics or any(metric.get("type") != "s2anet.DOTAMetric" for metric in metrics):
        return
    names = ("mAP", "mAP_area", *(f"AP50/{name}" for name in cfg.classes))
    prefixes = [metric.get("prefix") or DOTAMetric.default_prefix for metric in metrics]
    available = [f"{prefix}/{name}" for prefix in prefixes for name in names]
    hooks = {key: cfg.to_dict().get(key) for key in ("default_hooks", "custom_hooks")}
    for path, value in flatten_config(hooks):
        is_monitored = any(key in MONITOR_KEYS for key in path.split(".")[2:])
        if is_monitored and isinstance(value, str) and value not in ("auto", *available):
            hint = format_suggestion(value, available) or f" Its main one is {available[0]}."
            raise UserError(f"{path}: validation gives no score {value!r}.{hint}")


def check_output_paths(cfg: Config, index: DatasetIndex | None, role: str) -> None:
    """Raise `UserError` if the metrics of `role`, "val" or "test", would overwrite an input."""
    scenes = index.get_scenes(role) if index else []
    inputs = [cfg.get("load_from"), *get_source_files(cfg), *iter_scene_files(scenes)]
    for metric in iter_nested(cfg.get(f"{role}_evaluator")):
        if not isinstance(metric, dict):
            continue
        check_inputs_not_overwritten("--out", [metric.get("out_file_path")], inputs)
        if out_dir := metric.get("out_dir") or (role == "test" and cfg.work_dir):
            outputs = [Path(out_dir, name) for name in TEST_OUTPUT_NAMES]
            check_inputs_not_overwritten("--work-dir", outputs, inputs)
        if index and (show_dir := metric.get("show_dir")):
            outputs = [Path(show_dir, f"{scene.name}.png") for scene in scenes]
            _check_show_dir(Path(show_dir), outputs, index)


@convert_config_errors("pipeline")
def _validate_pipelines(cfg: Config) -> None:
    for pipeline in iter_pipelines(cfg, ["train_dataloader", "val_dataloader"]):
        Compose(copy.deepcopy(pipeline))


@convert_config_errors("param_scheduler")
def _validate_lr_schedulers(cfg: Config) -> None:
    """Build them for a dummy optimizer, which may lack the parameters of other schedulers."""
    schedulers: Any = cfg.get("param_scheduler") or []
    for scheduler_cfg in schedulers if isinstance(schedulers, list) else [schedulers]:
        if isinstance(scheduler_cfg, dict) and str(scheduler_cfg.get("type")).endswith("LR"):
            defaults = {"optimizer": torch.optim.SGD([torch.zeros(1)], lr=1), **DUMMY_SCHEDULE}
            PARAM_SCHEDULERS.build(copy.deepcopy(scheduler_cfg), default_args=defaults)


def _check_show_dir(show_dir: Path, outputs: list[Path], index: DatasetIndex) -> None:
    """Overlays are named after the images, so they could replace them or be read as data."""
    if show_dir.exists():
        directories = {path for source in index.sources.values() for path in source.images}
        images = find_files(directories, IMAGE_SUFFIXES)
        if any(map(show_dir.samefile, {image.parent for image in images})):
            raise UserError(f"{show_dir} holds the data's images; choose another --show-dir")
        check_inputs_not_overwritten("--show-dir", outputs, images)
    else:
        isolate_output_directory("--show-dir", show_dir, index.root)
