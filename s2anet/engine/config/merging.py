"""Merges a checkpoint into a config: the settings that its weights depend on take precedence."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints.allowed_types import find_unsafe_types, strip_initialization
from s2anet.engine.checkpoints.reading import Checkpoint, get_default_classes
from s2anet.engine.config.data import inherit_heading
from s2anet.errors import UserError
from s2anet.structures.model_card import Settings
from s2anet.structures.tiling_policy import UNLIMITED_SIDE, TilingPolicy
from s2anet.utils.console import format_name_list

# The weights do not depend on these keys, so the config's values are used.
CONFIGURABLE_BACKBONE_KEYS = ("frozen_stages", "norm_eval", "with_cp", "drop_path_rate")
CONFIGURABLE_STAGE_KEYS = (
    *("assigner", "loss_cls", "loss_bbox", "loss_extra"),
    *("balance", "periodic_angle", "heading_weight"),
)
CONFIGURABLE_TEST_KEYS = ("score_thr", "nms_pre", "nms_iou_thr", "max_per_img", "vote_iou_thr")
ANGLE_FREE_CODERS = ("s2anet.ElongationCoder", "s2anet.DirectionCoder")


def check_lineage_applies(options: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
    """Raise `UserError` if `options` set `lineage` but `checkpoint` is not a third-party file."""
    if options.get("lineage") and not (checkpoint and checkpoint.layout):
        raise UserError("--lineage applies only to a third-party checkpoint, and none is loaded")


def merge_checkpoint(cfg: Config, checkpoint: Checkpoint, training: bool) -> None:
    """Copy the settings that `checkpoint` depends on into `cfg`, for `training` or for testing.

    A checkpoint with a third-party lineage replaces `cfg.model`. Any other replaces only the
    model's box coders.
    """
    card = checkpoint.card
    scaling = card.pixels if training else card.pixels.with_nodata_as_default()
    if scaling.section and not cfg.get("finetune"):
        pixels = cfg.get("pixels") or {}
        defaults = {k: v for k, v in scaling.section.items() if pixels.get(k) is None}
        cfg.pixels = {**pixels, **defaults}
    if cfg.get("tiling"):
        for key in ("pad_value", "cut_objects"):
            if getattr(card.tiling, key) != getattr(TilingPolicy, key):
                cfg.tiling.setdefault(key, getattr(card.tiling, key))
        # Training derives max_whole from the sizes of its own objects.
        max_whole = 0 if training or card.tiling.resize else card.tiling.max_whole
        if cfg.tiling.get("max_whole", 0) < max_whole < UNLIMITED_SIDE:
            cfg.tiling.max_whole = max_whole
    if card.lineage:
        cfg.model, cfg.lineage = _merge_model(cfg, checkpoint, training), card.lineage
        checkpoint.notes.append("Its layers, anchors and box coding replace the config's.")
    elif card.model:
        _merge_coders(cfg, checkpoint)
        if _get_decoding_settings(card.model) != _get_decoding_settings(cfg.model.to_dict()):
            checkpoint.notes.append(
                f"Warning: {checkpoint.path} was trained with other anchors, box coding or "
                "normalization than the config's. Without a config, it runs with its own."
            )
    inherit_heading(cfg, card, allow_override=training and not cfg.get("resume"))
    if not cfg.get("finetune"):
        assign_class_names(cfg, checkpoint)


def assign_class_names(cfg: Config, checkpoint: Checkpoint) -> None:
    """Give a third-party `checkpoint` without class names those of `cfg`, or default names."""
    if checkpoint.classes or not checkpoint.layout:
        return
    if configured := not cfg.get("select_classes") and cfg.get("classes"):
        names = (configured,) if isinstance(configured, str) else tuple(map(str, configured))
    else:
        names = get_default_classes(cfg.model.bbox_head.num_classes)
        checkpoint.notes.append(
            f"It does not name its classes, so they are assumed to be {format_name_list(names)}. "
            "Set the config field `classes` to change them."
        )
    checkpoint.card = replace(checkpoint.card, classes=names)


def _merge_coders(cfg: Config, checkpoint: Checkpoint) -> None:
    """Use the checkpoint's coders. Its weights may load under others, but decode to wrong boxes."""
    previous = _get_decoding_settings(cfg.model.to_dict())
    stored_stages = _get_stages(strip_initialization(checkpoint.card.model))
    for stage, stored_stage in zip(_get_stages(cfg.model), stored_stages, strict=False):
        if not find_unsafe_types(stored_stage.get("coder")):
            replaced_coder = stage.pop("coder", None)
            stage.update(_select_keys(stored_stage, ("coder",)))
            _update_periodic_angle(stage, replaced_coder)
    if _get_decoding_settings(cfg.model.to_dict()) != previous:
        checkpoint.notes.append(f"The box coding of {checkpoint.path} replaces the config's.")


def _update_periodic_angle(stage: Settings, replaced_coder: Settings | None) -> None:
    """Keep the loss continuous in the angle, for which a `DeltaCoder` needs `periodic_angle`."""
    if (stage.get("coder") or {}).get("type") in ANGLE_FREE_CODERS:
        stage.pop("periodic_angle", None)
    elif (replaced_coder or {}).get("type") in ANGLE_FREE_CODERS:
        stage["periodic_angle"] = True


def _merge_model(cfg: Config, checkpoint: Checkpoint, training: bool) -> Settings:
    """Return the checkpoint's model, with the configurable keys and unsafe sections from `cfg`."""
    configured, stored = cfg.model.to_dict(), strip_initialization(checkpoint.card.model)
    model = {k: configured[k] if find_unsafe_types(v) else v for k, v in stored.items()}
    if len({m["backbone"]["type"].rpartition(".")[2] for m in (model, configured)}) == 1:
        model["backbone"] |= _select_keys(configured["backbone"], CONFIGURABLE_BACKBONE_KEYS)
    model["test_cfg"] |= _select_keys(configured.get("test_cfg") or {}, CONFIGURABLE_TEST_KEYS)
    if not training:
        return model
    if (head_type := model["bbox_head"]["type"]) != configured["bbox_head"]["type"]:
        raise UserError(
            f"{checkpoint.path} contains a {head_type}, but the config trains a "
            f"{configured['bbox_head']['type']}; choose a config with the same head"
        )
    for stage, configured_stage in zip(_get_stages(model), _get_stages(configured), strict=False):
        stage |= _select_keys(configured_stage, CONFIGURABLE_STAGE_KEYS)
        _update_periodic_angle(stage, configured_stage.get("coder"))
    if cfg.get("finetune"):
        model["bbox_head"]["num_classes"] = configured["bbox_head"].get("num_classes")
    return model


def _get_stages(model: Settings) -> list[Settings]:
    head = model["bbox_head"]
    return head.get("stages") or [head.get(name) or {} for name in ("fam", "odm", "stage")]


def _get_decoding_settings(model: Settings) -> Any:
    """Return the normalization, anchors and coders, which the weights' shapes do not reveal."""
    preprocessor = model.get("data_preprocessor") or {}
    settings = [
        _select_keys(preprocessor, ("mean", "std", "bgr_to_rgb")),
        model["bbox_head"].get("anchors"),
        [stage.get("coder") for stage in _get_stages(model)],
    ]
    return json.loads(json.dumps(settings, default=str))  # converts tuples to lists


def _select_keys(settings: Mapping[str, Any], keys: tuple[str, ...]) -> Settings:
    return {key: settings[key] for key in keys if key in settings}
