"""Tests of the assigners."""

import math

import numpy as np
import pytest
import shapely
import torch

from s2anet.models import CenterAssigner, MaxIoUAssigner, SquareAnchors, TaskAlignedAssigner
from s2anet.models.task_modules.anchors import GridPoints
from s2anet.structures.boxes import boxes_to_polygons
from tests.support.oracles import compute_exact_iou, make_random_boxes

POINTS = GridPoints(torch.cartesian_prod(*[torch.arange(8) * 8 + 3.5] * 2), 8)
ALL_VALID = torch.ones(64, dtype=torch.bool)


def assign_anchors(anchors, gt_boxes, valid=None):
    valid = torch.tensor(valid or [True] * len(anchors))
    anchors, gt_boxes = (torch.tensor(boxes).float().view(-1, 5) for boxes in (anchors, gt_boxes))
    return MaxIoUAssigner().assign(anchors, gt_boxes, valid).tolist()


def test_max_iou_assigner_applies_thresholds_and_best_anchor_rule(backend):
    anchors = [(0, 0, w, 10, 0) for w in (10, 5, 4.5, 4, 3.9)] + [(50, 0, 30, 30, 0)]
    assert assign_anchors(anchors, [(0, 0, 10, 10, 0), (50, 0, 3, 3, 0)]) == [1, 1, -1, -1, 0, 2]
    assert assign_anchors(anchors, []) == [0] * 6


def test_max_iou_assigner_object_without_overlap_gets_no_anchor(backend):
    assert assign_anchors([(0, 0, 9, 9, 0), (9, 0, 9, 9, 0)], [(99, 0, 9, 9, 0)]) == [0, 0]


def test_max_iou_assigner_small_object_gets_all_tied_anchors(backend):
    anchors = [(1000 + x, 1000 + y, 32, 32, 0) for x in (-8, 0, 8) for y in (-8, 0, 8)]
    for theta in np.linspace(0, 3, 20):
        assert assign_anchors(anchors, [(1000.3, 999.1, 7.7, 3.1, theta)]) == [1] * 9


def test_max_iou_assigner_shared_best_anchor_goes_to_later_object(backend):
    assert assign_anchors([(0, 0, 9, 9, 0)], [(0, 0, 9, 9, 0), (0, 0, 2, 2, 0)]) == [2]


def test_max_iou_assigner_ignores_invalid_anchor(backend):
    anchors = [(0, 0, 9, 9, 0), (7, 0, 9, 9, 0)]
    assert assign_anchors(anchors, [(0, 0, 9, 9, 0)], valid=[False, True]) == [-1, 1]


def test_center_assigner_matches_loop_over_axis_aligned_squares(backend):
    grid = SquareAnchors(strides=(8, 16))
    maps = torch.zeros(1, 1, 12, 12), torch.zeros(1, 1, 6, 6)
    anchors = torch.cat([grid.on_level(*level).flatten(0, 1) for level in enumerate(maps)])
    valid = torch.ones(len(anchors), dtype=torch.bool)
    gt_boxes = torch.tensor([[21.0, 18, 9, 3, 1], [58, 55, 110, 14, 2], [75, 22, 20, 50, 0]])
    squares = [(21, 18, 32, 32, 0), (58, 55, 62, 62, 0), (75, 22, 35, 35, 0)]
    ious = np.array([[compute_exact_iou(a, torch.tensor(s)) for s in squares] for a in anchors])
    expected = np.where(ious.max(axis=1) >= 0.4, ious.argmax(axis=1) + 1, 0)
    assert np.bincount(expected)[1:].min() >= 5
    assert CenterAssigner().assign(anchors, gt_boxes, valid).tolist() == expected.tolist()
    for degenerate in (gt_boxes[:0], gt_boxes * torch.tensor([1, 1, 1, 0, 1])):
        assert not CenterAssigner().assign(anchors, degenerate, valid).any()


def test_center_assigner_small_object_uses_finest_level_at_any_scale():
    for scale in (2, 4):
        grid, level_map = SquareAnchors(strides=(8, 16), scale=scale), torch.zeros(1, 1, 6, 6)
        anchors = torch.cat([grid.on_level(level, level_map).flatten(0, 1) for level in (0, 1)])
        small = torch.tensor([[21.0, 18, 9, 3, 1]])
        fine, coarse = CenterAssigner().assign(anchors, small, torch.ones(72) > 0).chunk(2)
        assert fine.any() and not coarse.any()


def make_predictions():
    boxes = torch.cat([POINTS.centers, 10 + 20 * torch.rand(64, 2), torch.randn(64, 1)], dim=1)
    return boxes, torch.randn(64, 3)


def test_task_aligned_assigner_matches_loop_over_objects():
    (boxes, logits), valid = make_predictions(), torch.rand(64) > 0.1
    gt_boxes, labels = make_random_boxes(9, 64).float(), torch.randint(3, (9,))
    expected, max_ious = [0 if is_valid else -1 for is_valid in valid], [-1.0] * 64
    for number, (box, label) in enumerate(zip(gt_boxes, labels, strict=True), 1):
        widened = torch.cat([box[:2], box[2:4].clamp(min=12), box[4:]])
        region = shapely.Polygon(boxes_to_polygons(widened[None].numpy())[0])
        inside = [k for k in range(64) if valid[k] and shapely.contains_xy(region, *boxes[k, :2])]
        ious = {k: compute_exact_iou(box.numpy(), boxes[k].numpy()) for k in inside}
        for k in sorted(inside, key=lambda k: -logits[k, label].sigmoid() * ious[k] ** 6)[:4]:
            if ious[k] > max_ious[k]:
                expected[k], max_ious[k] = number, ious[k]
    gt_inds = TaskAlignedAssigner(topk=4).assign(POINTS, boxes, logits, gt_boxes, labels, valid)
    assert len(set(expected)) > 6
    assert gt_inds.tolist() == expected


@pytest.mark.parametrize("theta", [0, math.pi / 4, 1])
def test_task_aligned_assigner_matches_tiny_box_but_not_zero_area_box(theta):
    gt_boxes = torch.tensor([[23.5, 23.5, 1, 1, theta], [43.5, 43.5, 20, 0, 0]])
    labels = torch.zeros(2, dtype=torch.long)
    gt_inds = TaskAlignedAssigner().assign(POINTS, *make_predictions(), gt_boxes, labels, ALL_VALID)
    assert set(gt_inds.tolist()) == {0, 1}
