"""Identifies a third-party checkpoint by its keys, and maps s2anet's state-dict keys to them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

HeadFamily = Literal["s2anet", "cascade", "retina"]

# Constant index tables, and layers that the authors' code builds but never calls.
UNUSED_KEY_PATTERN = re.compile(r"\.or_conv\.indices$|\.or_pool\.conv\.")
DEFAULT_LEVEL_COUNT = 5
MMROTATE1_LINEAGES = ("mmrotate1_le135", "mmrotate1_le90")
AUTHORS_LINEAGES = ("authors_master", "authors_original")


@dataclass(frozen=True)
class KeyLayout:
    """The naming scheme of a third-party state dict.

    Attributes:
        family: the head's architecture.
        lineages: the implementations that save these keys, the most likely first.
        modules: by s2anet's module name within the head, the source's name within the model.
    """

    family: HeadFamily
    lineages: tuple[str, ...]
    modules: Mapping[str, str]

    def get_source_key(self, key: str) -> str:
        """Return the third-party name of s2anet's state-dict `key`."""
        for module, source_module in self.modules.items():
            if key.startswith(prefix := f"bbox_head.{module}."):
                *layer, parameter = key.removeprefix(prefix).split(".")
                wrapper = ["conv"] if module.endswith(".tower") else []  # mmcv's ConvModule
                return ".".join([source_module, *layer, *wrapper, parameter])
        return key


def find_layout(keys: Collection[str]) -> KeyLayout | None:
    """Return the layout of the state-dict `keys`, or None if they are s2anet's or unknown."""

    def has_key(pattern: str) -> bool:
        return any(re.match(pattern, key) for key in keys)

    def count_indices(pattern: str) -> int:
        return len({match[1] for key in keys if (match := re.match(pattern, key))})

    if has_key(r"rbox_head\.(fam|odm)_"):
        return _build_authors_layout("rbox_head", AUTHORS_LINEAGES[::-1])
    if has_key(r"bbox_head\.(fam|odm)_"):
        return _build_authors_layout("bbox_head", AUTHORS_LINEAGES)
    if has_key(r"bbox_head\.\d+\.(align_conv|bbox_reg)\."):
        return _build_authors_cascade_layout(count_indices(r"bbox_head\.(\d+)\."))
    if has_key(r"(fam|odm)_head\."):
        level_count = max(DEFAULT_LEVEL_COUNT, count_indices(r"align_conv\.ac\.(\d+)\."))
        return _build_mmrotate0_layout(level_count)
    if has_key(r"bbox_head_(init|refine)\."):
        return _build_mmrotate1_layout(count_indices(r"bbox_head_refine\.(\d+)\."))
    if has_key(r"rbox_head\.retina_"):
        modules = _map_stage("stage", "rbox_head.", "retina_")
        return KeyLayout("retina", ("authors_original",), modules)
    if has_key(r"bbox_head\.retina_"):
        lineages = (*AUTHORS_LINEAGES, "mmrotate0", *MMROTATE1_LINEAGES)
        return KeyLayout("retina", lineages, _map_stage("stage", "bbox_head.", "retina_"))
    return None


def _map_stage(stage: str, source_prefix: str, output_prefix: str) -> dict[str, str]:
    return {
        f"{stage}.regress.tower": f"{source_prefix}reg_convs",
        f"{stage}.classify.tower": f"{source_prefix}cls_convs",
        f"{stage}.regress.output": f"{source_prefix}{output_prefix}reg",
        f"{stage}.classify.output": f"{source_prefix}{output_prefix}cls",
    }


def _build_authors_layout(head: str, lineages: tuple[str, ...]) -> KeyLayout:
    modules = {
        **_map_stage("fam", f"{head}.fam_", ""),
        **_map_stage("odm", f"{head}.odm_", ""),
        "align_convs.0.conv": f"{head}.align_conv",  # only in the ablations
        "align_convs.0.offset": f"{head}.align_conv_offset",  # only in the ablations
        "align_convs.0": f"{head}.align_conv.deform_conv",
        "or_conv": f"{head}.or_conv",
    }
    return KeyLayout("s2anet", lineages, modules)


def _build_authors_cascade_layout(stage_count: int) -> KeyLayout:
    modules: dict[str, str] = {}
    for i in range(stage_count):
        modules |= _map_stage(f"stages.{i}", f"bbox_head.{i}.", "bbox_")
        modules[f"stages.{i}.align_conv"] = f"bbox_head.{i}.align_conv.deform_conv"
    return KeyLayout("cascade", ("authors_master",), modules)


def _build_mmrotate0_layout(level_count: int) -> KeyLayout:
    modules = {
        **_map_stage("fam", "fam_head.", "retina_"),
        **_map_stage("odm", "odm_head.", "odm_"),
        **{f"align_convs.{i}": f"align_conv.ac.{i}.deform_conv" for i in range(level_count)},
        "or_conv": "odm_head.or_conv",
    }
    return KeyLayout("s2anet", ("mmrotate0",), modules)


def _build_mmrotate1_layout(refine_stage_count: int) -> KeyLayout:
    if refine_stage_count <= 1:
        modules = {
            **_map_stage("fam", "bbox_head_init.", "retina_"),
            **_map_stage("odm", "bbox_head_refine.0.", "retina_"),
            "align_convs.0": "bbox_head_refine.0.feat_refine_module.deform_conv",
            "or_conv": "bbox_head_refine.0.or_conv",
        }
        return KeyLayout("s2anet", MMROTATE1_LINEAGES, modules)
    modules = _map_stage("stages.0", "bbox_head_init.", "retina_")
    for i in range(refine_stage_count):
        stage, source_stage = f"stages.{i + 1}", f"bbox_head_refine.{i}"
        modules |= _map_stage(stage, f"{source_stage}.", "retina_")
        modules[f"{stage}.align_conv"] = f"{source_stage}.feat_refine_module.deform_conv"
        modules[f"{stage}.or_conv"] = f"{source_stage}.or_conv"
    return KeyLayout("cascade", MMROTATE1_LINEAGES, modules)
