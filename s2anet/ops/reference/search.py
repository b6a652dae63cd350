"""The reference implementation of the box searches: IoU matrix, enclosure, matching and NMS."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from s2anet.ops.reference.overlap import compute_overlap, sanitize_boxes

STRIP_SIZE = 1024  # boxes whose bounds are compared in one step
CPU_PAIR_COUNT = 1 << 16  # pairs whose IoU is computed in one step
# On an accelerator every batch of pairs synchronizes with the host, so batches are much larger.
ACCELERATOR_COMPARISON_COUNT = 1 << 27
ACCELERATOR_PAIR_COUNT = 1 << 20


def _compute_bounds(boxes: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = boxes[:, 4:].cos().abs(), boxes[:, 4:].sin().abs()
    half_extent = (boxes[:, 2:4] * cos + boxes[:, 2:4].flip(1) * sin) / 2
    return boxes[:, :2] - half_extent, boxes[:, :2] + half_extent


def _find_candidate_pairs(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of the indices (i, j) for which the bounds of a[i] and b[j] intersect."""
    if len(a) == 0 or len(b) == 0:
        return iter(())
    return (_find_pairs_by_strip if a.is_cpu else _find_pairs_exhaustively)(a, b)


def _find_pairs_exhaustively(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    (low_a, high_a), (low_b, high_b) = _compute_bounds(a), _compute_bounds(b)
    step = max(1, ACCELERATOR_COMPARISON_COUNT // len(b))
    for first in range(0, len(a), step):
        low, high = low_a[first : first + step, None], high_a[first : first + step, None]
        candidates = ((low_b <= high) & (high_b >= low)).all(2).nonzero()
        for pairs in candidates.split(ACCELERATOR_PAIR_COUNT):
            yield pairs[:, 0] + first, pairs[:, 1]


def _find_pairs_by_strip(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    (low_a, high_a), (low_b, high_b) = _compute_bounds(a), _compute_bounds(b)
    for rows in a[:, 0].argsort().split(STRIP_SIZE):  # a vertical strip, which excludes most of b
        low, high = low_a[rows, None], high_a[rows, None]
        strip_indices = ((low_b <= high.amax(0)) & (high_b >= low.amin(0))).all(1).nonzero()[:, 0]
        for columns in strip_indices.split(8 * STRIP_SIZE):
            candidates = ((low_b[columns] <= high) & (high_b[columns] >= low)).all(2).nonzero()
            for pairs in candidates.split(CPU_PAIR_COUNT):
                yield rows[pairs[:, 0]], columns[pairs[:, 1]]


def overlap_matrix(a: Tensor, b: Tensor, over_first: bool) -> Tensor:
    """Return the (n, m) IoUs of `a` and `b`; `over_first` divides by the area in `a` instead."""
    overlaps = a.new_zeros(len(a), len(b))
    a, b = sanitize_boxes(a), sanitize_boxes(b)
    for i, j in _find_candidate_pairs(a, b):
        overlaps[i, j] = compute_overlap(a[i], b[j], over_first).to(overlaps.dtype)
    return overlaps


def find_enclosing_boxes(points: Tensor, boxes: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the index of each point's first enclosing box, as `s2anet.ops.boxes` describes."""
    box_count, (x, y) = boxes.shape[1], points.T
    indices = points.new_full((len(boxes), class_count, len(points)), box_count)
    box_indices = torch.arange(box_count, device=points.device, dtype=points.dtype)[:, None]
    for image_indices, image_boxes, image_labels in zip(indices, boxes, labels, strict=True):
        cx, cy, w, h, theta = sanitize_boxes(image_boxes).T[..., None]
        dx, dy, cos, sin = x - cx, y - cy, theta.cos(), theta.sin()
        is_inside = ((dx * cos + dy * sin).abs() < w / 2) & ((dy * cos - dx * sin).abs() < h / 2)
        rows = image_labels.clamp(0, class_count - 1)[:, None]
        candidates = box_indices.where(is_inside & (rows == image_labels[:, None]), box_count)
        image_indices.scatter_reduce_(0, rows.expand_as(candidates), candidates, "amin")
    return indices.where(indices < box_count, -1).mT.int().contiguous()


def match(anchors: Tensor, objects: Tensor, tolerance: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results of `match_boxes` for a batch, with IoU ties within `tolerance`."""
    best_iou = anchors.new_empty(anchors.shape[:2])
    best_object = torch.empty_like(best_iou, dtype=torch.int64)
    low_quality_match = torch.empty_like(best_object)
    for i in range(len(anchors)):
        matches = _match_image(anchors[i], objects[i], tolerance)
        best_iou[i], best_object[i], low_quality_match[i] = matches
    return best_iou, best_object, low_quality_match


def _match_image(anchors: Tensor, objects: Tensor, tolerance: float) -> tuple[Tensor, ...]:
    best_iou = anchors.new_zeros(len(anchors))
    anchors, objects = sanitize_boxes(anchors), sanitize_boxes(objects)
    # Indices are stored as floats, because MPS has no scatter_reduce for int64.
    best_object = anchors.new_full((len(anchors),), len(objects))
    low_quality_match = torch.full_like(best_object, -1)
    object_max_ious = objects.new_zeros(len(objects))

    pair_batches = []
    for i, j in _find_candidate_pairs(anchors, objects):
        iou = compute_overlap(anchors[i], objects[j])
        best_iou.scatter_reduce_(0, i, iou.to(best_iou.dtype), "amax")
        object_max_ious.scatter_reduce_(0, j, iou, "amax")
        pair_batches.append((i, j, iou))
    for i, j, iou in pair_batches:
        is_best = iou.to(best_iou.dtype) == best_iou[i]
        best_object.scatter_reduce_(0, i, j.where(is_best, len(objects)).to(iou.dtype), "amin")
        is_object_best = (iou > 0) & (iou >= object_max_ious[j] * (1 - tolerance))
        low_quality_match.scatter_reduce_(0, i, j.where(is_object_best, -1).to(iou.dtype), "amax")
    return best_iou, best_object.where(best_iou > 0, -1).long(), low_quality_match.long()


def nms(boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return the keep mask of `boxes`, which are sorted by label and then by descending score."""
    dtype, boxes = boxes.dtype, sanitize_boxes(boxes)
    suppression_pairs = [labels.new_empty(2, 0)]
    for i, j in _find_candidate_pairs(boxes, boxes):
        can_suppress = (i < j) & (labels[i] == labels[j])
        i, j = i[can_suppress], j[can_suppress]
        exceeds_threshold = compute_overlap(boxes[i], boxes[j]).to(dtype) > threshold
        suppression_pairs.append(torch.stack([i, j])[:, exceeds_threshold])
    pairs = torch.cat(suppression_pairs, dim=1)
    suppressors, suppressed = pairs[:, pairs[0].argsort()].cpu().numpy()

    keep = np.ones(len(boxes), dtype=bool)
    starts = np.searchsorted(suppressors, np.arange(len(boxes) + 1))
    for box in np.unique(suppressors):
        if keep[box]:
            keep[suppressed[starts[box] : starts[box + 1]]] = False
    return torch.from_numpy(keep).to(boxes.device)
