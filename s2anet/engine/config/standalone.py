"""Builds the test config of a checkpoint that is used without a config file.

It depends only on the model card and this module, so editing a shipped config cannot change it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints.allowed_types import find_unsafe_types, strip_initialization
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.input_mode import set_tiling
from s2anet.engine.config.loading import finalize_config
from s2anet.errors import UserError
from s2anet.structures.model_card import ModelCard, Settings
from s2anet.utils.console import format_name_list

DEFAULT_DATA_ROOT = "data/DOTA"
TRAINING_FIELD_PREFIXES = ("train_", "val_", "optim_wrapper", "param_scheduler")


def build_standalone_config(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Config:
    """Build the test config of `checkpoint` with `options`, if its types are safe to build."""
    card = checkpoint.card
    if not card.model:
        raise UserError(
            f"{checkpoint.path} has neither the keys of a known S2A-Net nor an s2anet config (its "
            f"keys: {format_name_list(checkpoint.weights, 3)}). If s2anet trained it, specify its "
            "config too."
        )
    model = strip_initialization(card.model)
    if custom_types := [*find_unsafe_types(model), *card.custom_steps]:
        raise UserError(
            f"the config in {checkpoint.path} uses {format_name_list(custom_types)}. A checkpoint "
            "never runs code by itself, so specify a config file whose custom_imports load that "
            "code: with --config, before the checkpoint in s2anet test, or for a teacher in "
            "default_hooks.distillation.config."
        )
    return build_config_from_card(replace(card, model=model), checkpoint.path, options)


def build_config_from_card(card: ModelCard, path: str | Path, options: Mapping[str, Any]) -> Config:
    """Build a test config from `card` and `options`. The file `path` names the work directory."""
    metric = {"merge_iou_thr": card.tiling.merge_iou_thr, "count_difficult": card.count_difficult}
    cfg = Config(
        {
            **_build_default_settings(),
            **_select_data_fields(card.data, options.get("data_root")),
            "model": card.model,
            "tiling": {},
            "heading": list(card.heading) or None,
            "pixels": card.pixels.with_nodata_as_default().section,
            "test_evaluator": {"type": "s2anet.DOTAMetric", **metric},
            "work_dir": str(Path("work_dirs", Path(path).stem)),
        }
    )
    set_tiling(cfg, card.tiling)
    finalize_config(cfg, options)
    for field in [field for field in cfg if field.startswith(TRAINING_FIELD_PREFIXES)]:
        cfg.pop(field)  # the same options may be passed to train and test
    return cfg


def _select_data_fields(stored_fields: Settings, data_root: object) -> Settings:
    """Return the `stored_fields` that also apply to `data_root`, if that is another directory.

    It may lack the training data's splits or its label directory.
    """
    stored_root = Path(str(stored_fields.get("data_root", DEFAULT_DATA_ROOT))).expanduser()
    root = Path(str(data_root or stored_root)).expanduser()
    fields = {"data_root": str(root), "select_classes": stored_fields.get("select_classes", False)}
    if root.resolve() == stored_root.resolve():
        fields |= {k: v for k, v in stored_fields.items() if k not in ("data_root", "label_folder")}
    name = stored_fields.get("label_folder")
    if name and any((path / str(name)).is_dir() for path in (root, *root.glob("*"))):
        fields["label_folder"] = name
    return fields


def _build_default_settings() -> Settings:
    load, pack = {"type": "s2anet.LoadImage"}, {"type": "PackDetInputs"}
    zooms = [{"type": "s2anet.Zoom", "factor": factor} for factor in (1.0, 0.8, 1.25)]
    flips = [
        {"type": "RandomFlip", "prob": prob, "direction": direction}
        for prob, direction in ((0.0, "horizontal"), (1.0, "horizontal"), (1.0, "vertical"))
    ]
    return {
        "default_scope": "mmdet",
        "test_cfg": {"type": "TestLoop"},
        "test_dataloader": {
            "batch_size": 1,
            "num_workers": 2,
            "sampler": {"type": "DefaultSampler", "shuffle": False},
            "dataset": {"type": "s2anet.SceneDataset", "role": "test", "pipeline": [load, pack]},
        },
        "tta_model": {"type": "s2anet.MergeViews"},
        "tta_pipeline": [load, {"type": "TestTimeAug", "transforms": [zooms, flips, [pack]]}],
        "default_hooks": {
            "checkpoint": {"type": "s2anet.CheckpointHook"},
            "logger": {"type": "LoggerHook"},
            "divergence": {"type": "s2anet.DivergenceHook"},
            "history": {"type": "s2anet.HistoryHook"},
            "console": {"type": "s2anet.ConsoleHook"},
        },
        "env_cfg": {"dist_cfg": {"backend": "nccl"}},
        "randomness": {"seed": 0},
    }
