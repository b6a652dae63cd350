"""Builds the model card of a third-party checkpoint."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from s2anet.engine.converters.heads import translate_head
from s2anet.engine.converters.published import IMAGENET_NORMALIZATION
from s2anet.engine.converters.stored_config import Unreadable, require_readable
from s2anet.engine.converters.third_party import ThirdPartyCheckpoint
from s2anet.errors import UserError
from s2anet.structures.model_card import ModelCard, Settings
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.utils.nested import iter_nested

BASIC_RESNET_DEPTHS = {2: 18, 6: 34}  # by the block count of layer3
BOTTLENECK_RESNET_DEPTHS = {6: 50, 23: 101, 36: 152}
DOTA_CLASS_COUNTS = (15, 16, 18)
DOTA_TILE_SIZE = (1024, 1024)
MMROTATE_TILING = TilingPolicy(pad_value=(104, 116, 124), cut_objects="whole")
TILE_DIRECTORY_PATTERN = re.compile(r"split|tile|patch|crop", re.IGNORECASE)


def translate_checkpoint(source: ThirdPartyCheckpoint, lineage: str | None) -> ModelCard:
    """Return the model card of `source`. If `lineage` is None, it is inferred."""
    try:
        return _build_card(source, lineage)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        if isinstance(error, UserError) or not source.config:
            raise
        # An error that also occurs without the stored config is a bug, and propagates.
        with suppress(UserError):
            _build_card(ThirdPartyCheckpoint(source.layout, source.shapes, {}), lineage)
        message = f"its stored config has a value that s2anet cannot translate ({error!r})"
        raise UserError(message) from error


def _build_card(source: ThirdPartyCheckpoint, lineage: str | None) -> ModelCard:
    source.resolve_lineage(lineage)
    model = build_model_config(source)
    tiling = _infer_tiling(source, model["bbox_head"]["num_classes"])
    return ModelCard(model=model, tiling=tiling, lineage=source.lineage)


def build_model_config(source: ThirdPartyCheckpoint) -> Settings:
    """Return the `model` section for `source`, whose lineage must be resolved."""
    return {
        "type": "SingleStageDetector",
        "data_preprocessor": _translate_preprocessor(source),
        "backbone": source.get_setting("model.backbone") or _infer_resnet(source),
        "neck": _translate_neck(source),
        "bbox_head": translate_head(source),
        "test_cfg": _translate_test_cfg(source),
    }


def _infer_tiling(source: ThirdPartyCheckpoint, class_count: int) -> TilingPolicy:
    """Infer whether the model was trained on tiles or resized images, which no config records."""
    sections = _get_test_data_sections(source)
    scale = next((s[key] for s in sections for key in ("scale", "img_scale") if s.get(key)), None)
    if isinstance(scale, list) and not isinstance(scale[0], int):  # several, for augmentation
        scale = scale[0]
    if not sections and class_count == 1:  # the published one-class models are HRSC2016's
        scale = (800, 800) if source.lineage == "mmrotate0" else (800, 512)
    width, height = (scale, scale) if isinstance(scale, int) else scale or DOTA_TILE_SIZE

    paths = [str(s.get(key)) for s in sections for key in ("data_root", "img_prefix", "ann_file")]
    is_tiled = class_count in DOTA_CLASS_COUNTS or any(map(TILE_DIRECTORY_PATTERN.search, paths))
    tiling = TilingPolicy() if source.is_from_authors else MMROTATE_TILING
    if (width, height) == DOTA_TILE_SIZE or (width == height and is_tiled):
        source.notes.append(
            f"It is assumed to be trained on tiles of {width} pixels. For resized images, pass "
            f"--resize {width}."
        )
        return replace(tiling, size=width, overlap=min(200, width // 4))
    source.notes.append(
        f"It is assumed to be trained on images resized to {width} x {height}. For tiles, pass "
        f"--tile {min(width, height)}."
    )
    resizes = [s for s in sections if s.get("type") == "mmdet.Resize"]  # its default is False
    ignores_ratio = any(s.get("keep_ratio") is False for s in sections)
    keep_ratio = not ignores_ratio and all(s.get("keep_ratio") for s in resizes)
    return tiling.with_resize((width, height), keep_ratio)


def _get_test_data_sections(source: ThirdPartyCheckpoint) -> list[Settings]:
    """Return every dict in the test data's stored config: datasets and their transforms."""
    data = source.config.get("test_dataloader") or source.config.get("data")
    if isinstance(data, dict):
        data = data.get("test", data)
    elif isinstance(data, Unreadable):
        data = source.config.get("test_pipeline")
    return [item for item in iter_nested(data) if isinstance(item, dict)]


def _translate_preprocessor(source: ThirdPartyCheckpoint) -> Settings:
    sections = _get_test_data_sections(source)
    normalize = next((s for s in sections if s.get("type") == "Normalize"), None)
    stored = (
        source.get_setting("model.data_preprocessor")
        or require_readable(normalize, "Normalize")
        or source.get_setting("img_norm_cfg")
    )
    if not stored:
        source.notes.append("It stores no normalization, so ImageNet's values are used.")
        stored = IMAGENET_NORMALIZATION
    return {
        "type": "DetDataPreprocessor",
        "mean": stored.get("mean"),
        "std": stored.get("std"),
        # The default is True in Normalize and False in DetDataPreprocessor.
        "bgr_to_rgb": stored.get("bgr_to_rgb", stored.get("to_rgb", stored is normalize)),
        "pad_size_divisor": stored.get("pad_size_divisor", 32),
    }


def _infer_resnet(source: ThirdPartyCheckpoint) -> Settings:
    stem_channels = source.get_conv_shape("backbone.conv1.weight")[0]
    is_bottleneck = source.has_weight("backbone.layer1.0.conv3.weight")
    depths = BOTTLENECK_RESNET_DEPTHS if is_bottleneck else BASIC_RESNET_DEPTHS
    if not (depth := depths.get(source.count_layers(r"\.layer3\.(\d+)\."))):
        raise UserError("it stores no config, and its backbone is not a plain ResNet")
    return {
        "type": "ResNet",
        "depth": depth,
        "stem_channels": stem_channels,
        "base_channels": source.get_conv_shape("backbone.layer1.0.conv1.weight")[0],
        "frozen_stages": 1,
    }


def _translate_neck(source: ThirdPartyCheckpoint) -> Any:
    if stored := source.get_setting("model.neck"):
        neck = dict(stored)
        on_inputs = neck.pop("extra_convs_on_inputs", True)  # mmdet 1's option
        if neck.get("add_extra_convs") is True:
            neck["add_extra_convs"] = "on_input" if on_inputs else "on_output"
        return neck
    laterals = [source.get_conv_shape(f"neck.lateral_convs.{n}.conv.weight") for n in range(3)]
    return {
        "type": "FPN",
        "in_channels": [laterals[0][1] // 2, *(shape[1] for shape in laterals)],
        "out_channels": laterals[0][0],
        "start_level": 1,
        "add_extra_convs": "on_input",
        "num_outs": 5,
    }


def _translate_test_cfg(source: ThirdPartyCheckpoint) -> Settings:
    stored = source.get_setting("model.test_cfg", "test_cfg", default={})
    nms, is_mmrotate1 = stored.get("nms", {}), source.lineage.startswith("mmrotate1")
    undo_resize = "scalar" if source.is_from_authors else "exact" if is_mmrotate1 else "per_axis"
    return {
        **{k: stored[k] for k in ("score_thr", "nms_pre", "max_per_img") if k in stored},
        "nms_iou_thr": nms.get("iou_threshold", nms.get("iou_thr", 0.1)),
        "nms_pre_counts": "pairs" if is_mmrotate1 else "cells",
        "clamp_centers": not source.is_from_authors,
        "undo_resize": undo_resize,
    }
