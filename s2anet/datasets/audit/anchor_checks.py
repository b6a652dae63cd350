"""Detects objects that are too small or too thin for the default anchors."""

import numpy as np

from s2anet.structures.issues import DatasetIssue
from s2anet.utils.console import format_name_list

# In pixels. The smallest anchors are squares of side 32 at stride 8.
SMALL_SIZE = 12  # a smaller box has an IoU below 0.15 with such an anchor
TARGET_SIZE = 24  # about the smallest box that reaches an IoU of 0.5
THIN_SIDE = 4  # half the stride of the finest level
THIN_ASPECT_RATIO = 10  # no square has an IoU above 0.19 with such a box
WARNING_FRACTION = 0.25  # of the objects of a class


def check_anchor_coverage(boxes: np.ndarray, names: np.ndarray) -> list[DatasetIssue]:
    """Return warnings about classes with many small or thin objects.

    Args:
        boxes: (N, 5) in long-side form, in pixels.
        names: (N,) class names.
    """
    long_side, short_side = boxes[:, 2:4].T
    size = np.sqrt(long_side * short_side)
    is_small = size < SMALL_SIZE
    is_thin = ~is_small & ((long_side > THIN_ASPECT_RATIO * short_side) | (short_side < THIN_SIDE))
    issues = []
    if classes := _format_affected_classes(is_small, names):
        scale = int(np.clip(round(TARGET_SIZE / np.median(size[is_small])), 2, 4))
        detail = (
            f"{classes} are under {SMALL_SIZE} pixels in size, too small for the default anchors "
            f"of 32. Enlarge the images, with --cfg-options 'tiling.scales=[{scale}]' in train and "
            f"test and --scales {scale} in predict, or halve the anchors, with "
            "model.bbox_head.anchors.scale=2"
        )
        issues.append(DatasetIssue("small objects", detail, None))
    if classes := _format_affected_classes(is_thin, names):
        detail = (
            f"{classes} are over {THIN_ASPECT_RATIO} times as long as wide, or under {THIN_SIDE} "
            "pixels wide: too thin for the default square anchors. The tiny and plus configs "
            "assign more anchors to them; in another config, set --cfg-options "
            "model.bbox_head.fam.assigner.type=s2anet.CenterAssigner. Enlarge narrow objects with "
            "'tiling.scales=[2]'"
        )
        issues.append(DatasetIssue("thin objects", detail, None))
    return issues


def _format_affected_classes(mask: np.ndarray, names: np.ndarray) -> str:
    """Format the classes that reach `WARNING_FRACTION` in `mask`, as "40% of car, 90% of van"."""
    classes, labels = np.unique(names, return_inverse=True)
    fractions = np.bincount(labels, weights=mask) / np.bincount(labels)
    affected = np.flatnonzero(fractions >= WARNING_FRACTION)
    return format_name_list(f"{fractions[index]:.0%} of {classes[index]}" for index in affected)
