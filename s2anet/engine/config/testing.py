"""Builds the config with which a checkpoint is tested, used for prediction or exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints.cards import get_tiling_policy
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.config.input_mode import set_tiling
from s2anet.engine.config.loading import apply_options, load_config, reapply_options
from s2anet.engine.config.merging import assign_class_names, check_lineage_applies, merge_checkpoint
from s2anet.engine.config.standalone import build_config_from_card, build_standalone_config
from s2anet.engine.config.translation import get_source_config
from s2anet.errors import UserError, check_exclusive, check_integer
from s2anet.structures.model_card import ModelCard, Settings
from s2anet.structures.tiling_policy import MIN_INPUT_SIDE


def build_test_config(
    path: str | Path,
    config: str | Path | None,
    options: Mapping[str, Any],
    tile: int | None = None,
    resize: int | None = None,
) -> tuple[Config, Checkpoint]:
    """Read a checkpoint, and build the config that reproduces its detections.

    Args:
        path: the checkpoint.
        config: a config file or name. If None, the config is built from the model card.
        options: overrides by dotted key.
        tile: a tile size in pixels, to override the input mode.
        resize: a size in pixels to fit images to, in place of `tile`.
    """
    if config is None:
        checkpoint = Checkpoint(path, options.get("lineage"))
        cfg = build_standalone_config(checkpoint, options)
        assign_class_names(cfg, checkpoint)
    else:
        cfg = load_config(config, options)
        is_supported = has_supported_head(cfg)
        checkpoint = Checkpoint(path, cfg.get("lineage"), is_supported, get_source_config(cfg))
        cfg.finetune = False
        _merge_for_testing(cfg, checkpoint)
        reapply_options(cfg, options)
    check_lineage_applies(options, checkpoint)
    cfg.load_from, cfg.resume, cfg.finetune = str(path), False, False
    configured, trained = get_tiling_policy(cfg), checkpoint.card.tiling
    if tile is not None or resize is not None:
        _set_input_size(cfg, tile, resize)
    elif checkpoint.card.model and sorted(trained.resize or ()) != sorted(configured.resize or ()):
        checkpoint.notes.append("The config does not resize images as the checkpoint's own did.")
    return cfg, checkpoint


def build_exported_test_config(
    path: str | Path,
    card: ModelCard,
    options: Mapping[str, Any],
    tile: int | None,
    resize: int | None,
) -> Config:
    """Build the test config of the exported model `path` from its `card`.

    `options`, `tile` and `resize` are as in `build_test_config`, but the model cannot be changed.
    """
    for key in options:
        if key.startswith("model") and not key.startswith("model.test_cfg"):
            raise UserError(f"{path} is an exported model, so {key} cannot be changed")
    cfg = build_config_from_card(card, path, options)
    if tile is not None or resize is not None:
        _set_input_size(cfg, tile, resize)
    return cfg


def set_deployed_model(cfg: Config, test_cfg: Settings, options: Mapping[str, Any]) -> None:
    """Replace the model of `cfg` with a `DeployedModel` that has `test_cfg` and `options`."""
    cfg.model = {"type": "s2anet.DeployedModel", "bbox_head": {}, "test_cfg": test_cfg}
    cfg.load_from = None
    apply_options(cfg, {k: v for k, v in options.items() if k.startswith("model.test_cfg")})


def _set_input_size(cfg: Config, tile: int | None, resize: int | None) -> None:
    check_exclusive(tile=tile, resize=resize)
    check_integer(MIN_INPUT_SIDE, tile=tile, resize=resize)
    policy = get_tiling_policy(cfg)
    set_tiling(cfg, policy.with_resize((resize, resize)) if resize else policy.with_overrides(tile))


def _merge_for_testing(cfg: Config, checkpoint: Checkpoint) -> None:
    merge_checkpoint(cfg, checkpoint, training=False)
    configured, trained = get_tiling_policy(cfg), checkpoint.card.tiling
    if checkpoint.card.lineage and trained.resize and not configured.resize:
        set_tiling(cfg, configured.with_resize(trained.resize, trained.keep_ratio))


def add_test_outputs(cfg: Config, out: str | Path | None, show_dir: str | Path | None) -> None:
    """Make `cfg` pickle each tile's raw predictions to `out`, and draw each scene in `show_dir`."""
    if out and not str(out).endswith((".pkl", ".pickle")):
        raise UserError(f"--out must end in .pkl, got {out}")
    metrics = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    for metric in metrics:
        if show_dir and metric.get("type") == "s2anet.DOTAMetric":
            metric["show_dir"] = str(show_dir)
    dumps = [{"type": "s2anet.DumpDetections", "out_file_path": str(out)}] if out else []
    cfg.test_evaluator = [*metrics, *dumps]
