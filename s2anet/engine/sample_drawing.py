"""Draws a training sample, after augmentation, with its targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.headings import reorder_corners_by_heading
from s2anet.structures.records import GroundTruth
from s2anet.visualization.overlay import draw_labels, draw_line

IGNORED_COLOR = (160, 160, 160)


def draw_sample(image: Tensor, sample: Any, classes: Sequence[str]) -> np.ndarray:
    """Draw the boxes of `sample` on `image`. Ignored instances are gray.

    Args:
        image: (3, H, W) BGR pixels from 0 to 255.
        sample: the image's `DetDataSample`.
        classes: the class names that its labels index.

    Returns:
        A uint8 BGR image with the channels last.
    """
    pixels = np.ascontiguousarray(image.permute(1, 2, 0).numpy().clip(0, 255), dtype=np.uint8)
    if ignored := sample.get("ignored_instances"):
        for corners in _to_ground_truth(ignored, classes).polygons:
            draw_line(pixels, np.vstack([corners, corners[:1]]), IGNORED_COLOR)
    return draw_labels(pixels, _to_ground_truth(sample.gt_instances, classes), classes, classes)


def _to_ground_truth(instances: Any, classes: Sequence[str]) -> GroundTruth:
    boxes = get_box_tensor(instances.bboxes).numpy()
    headings = boxes[:, 5] if boxes.shape[1] > 5 else np.full(len(boxes), np.nan)
    polygons = reorder_corners_by_heading(boxes_to_polygons(boxes), headings)
    names = np.array(classes)[instances.labels.numpy()]
    return GroundTruth(polygons, names, np.zeros(len(names), dtype=int), ~np.isnan(headings))
