"""Translates a third-party head to the config of an equivalent s2anet head.

Sizes come from the weights' shapes. Options come from the stored config, and default to those of
the lineage's published models.
"""

import math
from typing import NamedTuple

from s2anet.engine.converters.third_party import ThirdPartyCheckpoint
from s2anet.errors import UserError
from s2anet.structures.model_card import Settings

ALIGNMENT_TYPES = {"DCN": "DeformConv", "GA_DCN": "GA-DeformConv", "Conv": "Conv"}
FIRST_STAGE_NAMES = {"s2anet": "fam", "cascade": "stages.0", "retina": "stage"}
# mmrotate 1.x converts each anchor to its angle convention, which rotates a square anchor.
SQUARE_ANCHOR_ANGLES = {None: 0, "le135": math.pi / 2, "le90": -math.pi / 2, "oc": -math.pi / 2}
# The losses that are used unchanged. An unsupported loss does not affect inference.
MMDET_LOSSES = {"FocalLoss", "SmoothL1Loss", "L1Loss"}


class _StageConfig(NamedTuple):
    """The sections of a stored config that describe one stage."""

    head: Settings
    train_cfg: Settings
    loss_prefix: str


def translate_head(source: ThirdPartyCheckpoint) -> Settings:
    """Return the `bbox_head` section for `source`, whose lineage must be resolved."""
    family, configs = source.layout.family, _get_stage_configs(source)
    first_stage = f"bbox_head.{FIRST_STAGE_NAMES[family]}"
    feat_channels, in_channels = source.get_conv_shape(f"{first_stage}.regress.tower.0.weight")[:2]
    if source.has_weight(f"{first_stage}.align_conv.weight"):
        in_channels = source.get_conv_shape(f"{first_stage}.align_conv.weight")[1]
    first_head = configs[0].head
    depth = first_head.get("stacked_convs") or source.count_layers(r"(?:reg|cls)_convs\.(\d+)")
    sizes = {"in_channels": in_channels, "feat_channels": feat_channels, "stacked_convs": depth}
    anchors = _translate_anchors(source, first_head)
    if family == "s2anet":
        head = _translate_s2anet_head(source, configs)
    elif family == "cascade":
        head = _translate_cascade_head(source, configs)
    else:
        stage = _translate_stage(source, "stage", configs[0], refines_anchors=False)
        head = {"type": "s2anet.RotatedRetinaHead", "stage": stage}
    anchor_count = source.get_conv_shape(f"{first_stage}.regress.output.weight")[0] // 5
    logit_count = source.get_conv_shape(f"{first_stage}.classify.output.weight")[0]
    class_count = logit_count // max(anchor_count, 1)
    return {**head, "num_classes": class_count, **sizes, "anchors": anchors}


def _translate_s2anet_head(source: ThirdPartyCheckpoint, configs: list[_StageConfig]) -> Settings:
    alignment, layer = configs[0].head.get("align_conv_type"), "bbox_head.align_convs.0"
    if alignment is None and source.has_weight(f"{layer}.offset.weight"):
        guide_channels = source.get_conv_shape(f"{layer}.offset.weight")[1]
        alignment = "GA_DCN" if guide_channels == 5 else "DCN"
    elif alignment is None and source.is_from_authors and source.has_weight(f"{layer}.conv.bias"):
        alignment = "Conv"
    return {
        "type": "s2anet.S2ANetHead",
        "fam": _translate_stage(source, "fam", configs[0], refines_anchors=True),
        "odm": _translate_stage(source, "odm", configs[1], refines_anchors=False),
        "align_per_level": source.lineage == "mmrotate0",
        "alignment": ALIGNMENT_TYPES.get(str(alignment), "AlignConv"),
        "with_orconv": len(source.get_conv_shape("bbox_head.or_conv.weight")) == 5,
    }


def _translate_cascade_head(source: ThirdPartyCheckpoint, configs: list[_StageConfig]) -> Settings:
    stages = []
    for i, config in enumerate(configs):
        is_aligned = config.head.get("with_align", True) if source.is_from_authors else i > 0
        with_orconv = is_aligned and not source.is_from_authors
        refines_anchors = i + 1 < len(configs)
        stage = _translate_stage(source, f"stages.{i}", config, refines_anchors)
        stages.append({"with_alignconv": is_aligned, "with_orconv": with_orconv, **stage})
    return {"type": "s2anet.CascadeS2ANetHead", "stages": stages}


def _get_stage_configs(source: ThirdPartyCheckpoint) -> list[_StageConfig]:
    def get_config(head_paths: str, train_suffix: str, loss_prefix: str = "loss_") -> _StageConfig:
        head = source.get_setting(*(f"model.{name}" for name in head_paths.split()), default={})
        train_path = f"train_cfg{train_suffix}"
        train_cfg = source.get_setting(f"model.{train_path}", train_path, default={})
        return _StageConfig(head, train_cfg, loss_prefix)

    stage_count = sum(name.endswith("regress.output") for name in source.layout.modules)
    if source.layout.family == "retina":
        return [get_config("bbox_head rbox_head", "")]
    if source.lineage == "mmrotate0":
        return [get_config("fam_head", ".fam_cfg"), get_config("odm_head", ".odm_cfg")]
    if not source.is_from_authors:
        rest = [get_config(f"bbox_head_refine.{n}", f".refine.{n}") for n in range(stage_count - 1)]
        return [get_config("bbox_head_init", ".init"), *rest]
    if source.layout.family == "cascade":
        return [get_config(f"bbox_head.{n}", f".stage_cfg.{n}") for n in range(stage_count)]
    return [get_config("bbox_head rbox_head", f".{s}_cfg", f"loss_{s}_") for s in ("fam", "odm")]


def _translate_anchors(source: ThirdPartyCheckpoint, head: Settings) -> Settings:
    generator = {key.removeprefix("anchor_"): value for key, value in head.items()}
    generator |= head.get("anchor_generator", {})
    if generator.get("base_sizes") or generator.get("center_offset") or generator.get("centers"):
        raise UserError("its anchors have base_sizes, centers or center_offset (all unsupported)")
    angle_version = source.lineage.partition("mmrotate1_")[2] or None
    if angle_version and "anchor_generator" in head:
        angle_version = generator.get("angle_version")
    strides = generator.get("strides", (8, 16, 32, 64, 128))
    common = {"strides": strides, "centered": source.is_from_authors}
    is_original = source.lineage == "authors_original"
    if source.layout.family != "retina":
        return common | {
            "scale": generator.get("scales", [4])[0],
            "side_offset": -1 if is_original else 0,
            "angle": SQUARE_ANCHOR_ANGLES[angle_version],
        }
    base, count = generator.get("octave_base_scale", 4), generator.get("scales_per_octave", 3)
    return common | {
        "ratios": generator.get("ratios", (0.5, 1, 2) if source.is_from_authors else (1, 0.5, 2)),
        "scales": generator.get("scales") or [base * 2 ** (i / count) for i in range(count)],
        "angles": generator.get("angles", (0,)),
        "form": "whole_pixels" if is_original else angle_version,
    }


def _translate_stage(
    source: ThirdPartyCheckpoint, name: str, config: _StageConfig, refines_anchors: bool
) -> Settings:
    head, train_cfg, prefix = config
    assigner = train_cfg.get("assigner", {})
    default_loss = {"type": "SmoothL1Loss", "beta": 1 / 9 if source.is_from_authors else 0.11}
    stage: Settings = {
        "output_kernel": source.get_conv_shape(f"bbox_head.{name}.regress.output.weight")[-1],
        "coder": _translate_coder(source, head, refines_anchors),
        "assigner": {k: assigner[k] for k in ("pos_iou_thr", "neg_iou_thr") if k in assigner},
        "loss_cls": translate_loss(head.get(f"{prefix}cls", {})),
        "loss_bbox": translate_loss(head.get(f"{prefix}bbox", default_loss)),
    }
    if stage["loss_bbox"].get("type") == "s2anet.KFIoULoss":  # KFLoss includes a center loss
        weight = stage["loss_bbox"]["loss_weight"]
        stage["loss_extra"] = {"type": "s2anet.CenterLoss", "beta": 1 / 9, "loss_weight": weight}
    return {key: value for key, value in stage.items() if value}


def _translate_coder(source: ThirdPartyCheckpoint, head: Settings, refines: bool) -> Settings:
    is_le90 = source.lineage == "mmrotate1_le90"
    published = {"norm_factor": None if is_le90 else 1, "edge_swap": is_le90, "proj_xy": True}
    # The default arguments of mmrotate's coders.
    defaults = {"norm_factor": None, "edge_swap": False, "proj_xy": False, "angle_range": "oc"}
    coder: Settings = defaults | head["bbox_coder"] if "bbox_coder" in head else published | head
    default_range = "le90" if is_le90 else "le135"
    angle_range = coder.get("angle_version", coder.get("angle_range", default_range))
    if angle_range not in ("le135", "le90", "oc"):
        raise UserError(f"its angles are in the range {angle_range!r}; expected le135, le90 or oc")
    if angle_range == "oc" and source.lineage == "mmrotate0":
        angle_range = "oc_positive"
    if any(coder.get("target_means", ())) or coder.get("add_ctr_clamp"):
        raise UserError("its coder has target_means or add_ctr_clamp, which are unsupported")
    return {
        "angle_range": angle_range,
        "angle_unit": math.pi * coder["norm_factor"] if coder["norm_factor"] else 1,
        "edge_swap": coder["edge_swap"],
        "min_size_ratio": 1e-6 if refines and source.is_from_authors else 0.016,
        "in_anchor_frame": coder["proj_xy"],
        "stds": tuple(coder.get("target_stds", (1,) * 5)),
    }


def translate_loss(loss: Settings) -> Settings:
    """Return the s2anet config for the third-party `loss`, or an empty dict if there is none."""
    loss_type = loss.get("type", "").rpartition(".")[2]
    weight = loss.get("loss_weight", 1.0)
    if loss_type == "KFLoss":
        mode = {"ln": "log", "exp": "exp"}.get(loss.get("fun", "none"), "linear")
        return {"type": "s2anet.KFIoULoss", "mode": mode, "loss_weight": weight}
    if loss_type == "RotatedIoULoss" and loss.get("mode") != "square":
        mode = "linear" if loss.get("linear") or loss.get("mode") == "linear" else "log"
        return {"type": "s2anet.RotatedIoULoss", "mode": mode, "loss_weight": weight}
    return loss | {"type": f"mmdet.{loss_type}"} if loss_type in MMDET_LOSSES else {}
