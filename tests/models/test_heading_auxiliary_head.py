"""Tests of the auxiliary heading loss."""

import math

import numpy as np
import pytest
import torch
from shapely import LineString, Point, Polygon

from s2anet.models import S2ANetHead
from s2anet.models.dense_heads.heading_auxiliary_head import (
    LOGIT_GAIN,
    HeadingAuxiliaryHead,
    compute_axial_positions,
)
from s2anet.models.task_modules.anchors import GridPoints
from tests.support.arrows import compute_corners

ROWS, COLUMNS = torch.meshgrid(*[torch.arange(4.0, 96, 8)] * 2, indexing="ij")
POINTS = GridPoints(torch.stack([COLUMNS.flatten(), ROWS.flatten()], dim=1), 8)


@pytest.mark.parametrize("side", range(4))
def test_axial_positions_equal_distance_from_back_edge(side):
    rng = np.random.default_rng(side)
    for theta in rng.uniform(-2, 2, 5):
        (x, y), heading = rng.uniform(40, 56, 2), theta + side * math.pi / 2
        length, width = (24, 50) if side % 2 else (50, 24)
        outline = compute_corners(x, y, heading, length, width)
        shape, back = Polygon(outline), LineString(outline[2:])
        points = [Point(center) for center in POINTS.centers.tolist()]
        expected = [back.distance(p) / length if shape.contains(p) else np.nan for p in points]
        boxes = torch.tensor([[x, y, 50, 24, theta, heading]], dtype=torch.float32)
        np.testing.assert_allclose(
            compute_axial_positions(POINTS, boxes[None])[0], expected, atol=1e-5
        )


def test_axial_positions_skip_overlapping_object_without_heading():
    harbor, ship = [48, 48, 90, 90, 0, math.nan], [48, 48, 40, 20, 0, math.pi]
    expected = compute_axial_positions(POINTS, torch.tensor([[ship]]))
    for boxes in ([harbor, ship], [ship, harbor]):
        torch.testing.assert_close(
            compute_axial_positions(POINTS, torch.tensor([boxes])), expected, equal_nan=True
        )


@pytest.mark.parametrize("columns", [5, 6])
def test_axial_positions_without_objects_are_nan(columns):
    assert compute_axial_positions(POINTS, torch.zeros(1, 0, columns)).isnan().all()


def test_heading_head_loss_with_exact_logits_is_zero():
    gt_boxes = torch.tensor([[[48.0, 48, 64, 32, 0, 0]]])
    logits = ((COLUMNS - 16) / 64).logit(eps=1e-3)[None, None]
    head = HeadingAuxiliaryHead(1, per_cell=1, heading_weight=1)
    torch.nn.init.constant_(head.output.weight, 1 / LOGIT_GAIN)
    assert head.loss([logits], gt_boxes, POINTS).item() == pytest.approx(0, abs=1e-5)
    assert head.loss([-logits], gt_boxes, POINTS) > head.loss([0 * logits], gt_boxes, POINTS) > 0.1


def test_head_without_headings_has_no_auxiliary_weights():
    assert not any("front" in name for name in S2ANetHead(2, 8, 8).state_dict())
