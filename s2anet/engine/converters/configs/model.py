"""Translates the model of a third-party config.

It reuses the translation of checkpoints, so that the two cannot disagree, and rejects the keys
which that translation would ignore.
"""

from collections.abc import Mapping
from typing import Any

from s2anet.engine.converters.configs.section import Section
from s2anet.engine.converters.heads import FIRST_STAGE_NAMES, translate_loss
from s2anet.engine.converters.key_layouts import AUTHORS_LINEAGES, KeyLayout, find_layout
from s2anet.engine.converters.model_cards import build_model_config
from s2anet.engine.converters.third_party import ThirdPartyCheckpoint
from s2anet.errors import UserError
from s2anet.structures.model_card import Settings
from s2anet.utils.nested import iter_nested

DETECTOR_LINEAGES = {
    "S2ANet": "mmrotate0",
    "RotatedRetinaNet": "mmrotate0",
    "RefineSingleStageDetector": "mmrotate1_le135",
    "S2ANetDetector": "authors_master",
    "CascadeS2ANetDetector": "authors_master",
}
RETINA_LINEAGES = {"RetinaHeadRotated": "authors_master", "DeltaXYWHTRBBoxCoder": "mmrotate1_le135"}
HEAD_TYPES = (
    *("S2AHead", "S2ARefineHead", "RetinaHead", "RotatedRetinaHead", "ODMRefineHead"),
    *("KFIoURRetinaHead", "KFIoUODMRefineHead"),
    *("S2ANetHead", "CascadeS2ANetHead", "RetinaHeadRotated"),
)
ANCHOR_GENERATOR_TYPES = (
    *("RotatedAnchorGenerator", "FakeRotatedAnchorGenerator"),
    *("PseudoAnchorGenerator", "PseudoRotatedAnchorGenerator"),
)
CODER_TYPES = ("DeltaXYWHAOBBoxCoder", "DeltaXYWHTRBBoxCoder")
LOSS_TYPES = ("FocalLoss", "SmoothL1Loss", "L1Loss", "RotatedIoULoss", "KFLoss")
IOU_TYPES = ("RBboxOverlaps2D", "BboxOverlaps2D_rotated")
ANCHOR_SHAPE_KEYS = ("scales", "ratios", "octave_base_scale", "scales_per_octave", "angles")
STAGE_CONFIG_KEYS = ("fam_cfg", "odm_cfg", "init", "refine", "stage_cfg")
STAGE_NAMES = {"s2anet": ("fam", "odm"), "retina": ("stage",)}


def infer_lineage(config: Mapping[str, Any]) -> str | None:
    """Return the lineage of `config`, or None unless it is a third-party S2A-Net or RetinaNet."""
    model = config.get("model")
    if not isinstance(model, Mapping):
        return None
    model_type = str(model.get("type")).rpartition(".")[2]
    lineage = DETECTOR_LINEAGES.get(model_type)
    if model_type == "RetinaNet":  # only its components show whether it is rotated
        strings = (item for item in iter_nested(model) if isinstance(item, str))
        lineage = next(filter(None, map(RETINA_LINEAGES.get, strings)), None)
    if lineage == "mmrotate1_le135" and "le90" in iter_nested(model):
        return "mmrotate1_le90"
    return "authors_original" if lineage and "rbox_head" in model else lineage


def translate_model(root: Section, lineage: str) -> Settings:
    """Return the `model` section for the config `root` of `lineage`."""
    if lineage == "mmrotate0" and "train_dataloader" in root.values:
        raise UserError(
            "its model is written for mmrotate 0.x and its data for 1.x, so neither runs it"
        )
    model = root.read_section("model")
    model.ignore_keys("type", "num_stages", "backbone", "neck")
    layout, heads = _read_heads(model, lineage)
    for head in heads:
        _check_head(head, layout.family, heads[0])
    weights = _read_stage_weights(_read_model_section(model, root, "train_cfg", lineage))
    _check_test_cfg(_read_model_section(model, root, "test_cfg", lineage))
    _check_alignment(model.read_section("align_cfgs"), heads[0])
    preprocessor = model.read_section("data_preprocessor")
    preprocessor.read_type("DetDataPreprocessor")
    preprocessor.ignore_keys("mean", "std", "bgr_to_rgb", "pad_size_divisor", "boxtype2tensor")
    for key in ("backbone", "neck"):
        model.require_value(key)
    root.raise_if_rejected()

    shapes = _build_weight_shapes(layout, heads)
    settings = build_model_config(ThirdPartyCheckpoint(layout, shapes, root.values, lineage))
    del settings["bbox_head"]["num_classes"]  # the data determines it
    if pretrained := model.read_value("pretrained"):
        settings["backbone"]["init_cfg"] = {"type": "Pretrained", "checkpoint": pretrained}
    _apply_stage_weights(settings["bbox_head"], layout, weights)
    return settings


def _read_model_section(model: Section, root: Section, key: str, lineage: str) -> Section:
    """Read `key` from `model` or, before mmrotate 1.x, which uses it for a loop, from `root`."""
    is_inside = key in model.values or lineage.startswith("mmrotate1")
    return (model if is_inside else root).read_section(key)


def _read_heads(model: Section, lineage: str) -> tuple[KeyLayout, list[Section]]:
    """Return the key layout that the original code would save, and the section of each head."""
    if "fam_head" in model.values:
        heads = [model.read_section("fam_head"), model.read_section("odm_head")]
        keys = ["fam_head."]
    elif "bbox_head_init" in model.values:
        heads = [model.read_section("bbox_head_init"), *model.read_sections("bbox_head_refine")]
        model.require_value("bbox_head_refine")
        keys = [f"bbox_head_refine.{n}." for n in range(len(heads) - 1)]
    else:
        name = "rbox_head" if lineage == "authors_original" else "bbox_head"
        is_cascade = isinstance(model.require_value(name), list | tuple)
        heads = model.read_sections(name)
        keys = [f"{name}.retina_" if "Retina" in heads[0].read_type() else f"{name}.fam_"]
        keys = [f"{name}.{n}.bbox_reg." for n in range(len(heads))] if is_cascade else keys
    layout = find_layout(keys)
    assert layout is not None
    return layout, heads


def _build_weight_shapes(layout: KeyLayout, heads: list[Section]) -> dict[str, tuple[int, ...]]:
    """Return the shapes that `build_model_config` reads, as the original code would build them."""
    head, is_from_authors = heads[0], layout.lineages[0] in AUTHORS_LINEAGES
    width, in_channels = head.read_value("feat_channels", 256), head.read_value("in_channels", 256)
    shapes: dict[str, tuple[int, ...]] = {}
    for name in STAGE_NAMES.get(layout.family) or [f"stages.{n}" for n in range(len(heads))]:
        kernel = 1 if name == "fam" and is_from_authors else 3
        shapes[f"{name}.regress.output.weight"] = 5, width, kernel, kernel
    first_stage = FIRST_STAGE_NAMES[layout.family]
    shapes[f"{first_stage}.classify.output.weight"] = 1, width, 3, 3
    for n in range(head.read_value("stacked_convs", 4 if layout.family == "retina" else 2)):
        shapes[f"{first_stage}.regress.tower.{n}.weight"] = width, width if n else in_channels, 3, 3
    shapes["or_conv.weight"] = (1,) * (5 if head.read_value("with_orconv", True) else 4)
    return {layout.get_source_key(f"bbox_head.{key}"): shape for key, shape in shapes.items()}


def _check_head(head: Section, family: str, first_head: Section) -> None:
    if head.read_type(*HEAD_TYPES) not in HEAD_TYPES:
        return
    head.ignore_keys("num_classes", "target_stds", "reg_decoded_bbox", "loss_bbox_type")
    head.ignore_keys("with_align", "with_orconv", "align_conv_type", "anchor_strides")
    head.expect_values(align_conv_size=3, target_means=[0] * 5)
    for key in ("in_channels", "feat_channels", "stacked_convs"):
        if head.read_value(key) != first_head.values.get(key):
            head.reject_key(key, "every stage must have the first stage's value")
    anchors = head.read_section("anchor_generator")
    anchors.read_type(*ANCHOR_GENERATOR_TYPES)
    anchors.ignore_keys("strides", "angle_version")
    for section, prefix in (anchors, ""), (head, "anchor_"):
        if family == "retina":
            section.ignore_keys(*ANCHOR_SHAPE_KEYS, *(prefix + key for key in ANCHOR_SHAPE_KEYS))
            continue
        section.expect_values(**{f"{prefix}ratios": [1]})
        if len(section.read_value(f"{prefix}scales", [4])) != 1:
            section.reject_key(f"{prefix}scales", "S2A-Net has one anchor per cell")
    coder = head.read_section("bbox_coder")
    coder.read_type(*CODER_TYPES)
    coder.ignore_keys("angle_range", "angle_version", "norm_factor", "edge_swap", "proj_xy")
    coder.ignore_keys("target_stds", "use_box_type")
    coder.expect_values(target_means=[0] * 5, add_ctr_clamp=False)
    _check_alignment(head.read_section("frm_cfg"), first_head)
    for key in [key for key in head.get_unread_keys() if key.endswith(("_cls", "_bbox"))]:
        if not translate_loss(head.read_value(key, {})):
            head.read_section(key).read_type(*LOSS_TYPES)
            head.reject_key(key)


def _check_alignment(alignment: Section, first_head: Section) -> None:
    alignment.read_type("AlignConv")
    width = first_head.values.get("feat_channels", 256)
    alignment.expect_values(kernel_size=3, channels=width, feat_channels=width, deform_groups=1)
    alignment.ignore_keys("strides", "featmap_strides")


def _read_stage_weights(train_cfg: Section) -> list[float]:
    """Check `train_cfg`, and return the loss weights of the last stages."""
    keys = [key for key in STAGE_CONFIG_KEYS if key in train_cfg.values]
    for stage in [stage for key in keys for stage in train_cfg.read_sections(key)] or [train_cfg]:
        stage.expect_values(allowed_border=-1, pos_weight=-1)
        stage.ignore_keys("debug", "reg_decoded_bbox", "anchor_target_type", "anchor_inside_type")
        stage.read_section("sampler").read_type("PseudoSampler")
        coder, assigner = stage.read_section("bbox_coder"), stage.read_section("assigner")
        coder.read_type("DeltaXYWHABBoxCoder")
        coder.expect_values(target_means=[0] * 5, target_stds=[1] * 5, clip_border=True)
        assigner.read_type("MaxIoUAssigner", "MaxIoUAssignerRbox")
        assigner.ignore_keys("pos_iou_thr", "neg_iou_thr", "gpu_assign_thr")
        assigner.expect_values(min_pos_iou=0, ignore_iof_thr=-1, match_low_quality=True)
        assigner.read_section("iou_calculator").read_type(*IOU_TYPES)
    return train_cfg.read_value("stage_loss_weights") or train_cfg.read_value("loss_weight", [])


def _check_test_cfg(test_cfg: Section) -> None:
    test_cfg.ignore_keys("nms_pre", "score_thr", "max_per_img")
    test_cfg.expect_values(min_bbox_size=0)
    nms = test_cfg.read_section("nms")
    nms.expect_values(type="nms_rotated")
    nms.ignore_keys("iou_thr", "iou_threshold")


def _apply_stage_weights(head: Settings, layout: KeyLayout, weights: list[float]) -> None:
    stages = head.get("stages") or [head[name] for name in STAGE_NAMES[layout.family]]
    for stage, weight in zip(reversed(stages), reversed(weights), strict=False):
        if weight == 1:
            continue
        for name in {"loss_cls", "loss_bbox", *stage.keys() & {"loss_extra"}}:
            loss = stage.setdefault(name, {})
            loss["loss_weight"] = weight * loss.get("loss_weight", 1)
