"""Tests of the box coders."""

import math

import numpy as np
import pytest
import shapely
import torch
from torch.testing import assert_close

from s2anet.models import DeltaCoder, DirectionCoder, ElongationCoder, SquareAnchors
from tests.support.oracles import box_to_shapely, compute_exact_iou, make_random_boxes

DIRECTION_CODER = DirectionCoder()
LE90 = dict(angle_range="le90", angle_unit=1, edge_swap=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(side_offset=-1), (27.25, 7.625, 62, 15.5, 0.31416)),
        (dict(), (27.5, 7.5, 64, 16, 0.31416)),
        (dict(centered=False), (24, 4, 64, 16, 0.31416)),
        (dict(centered=False, angle=math.pi / 2), (20, 16, 64, 16, 1.88496)),
    ],
)
def test_delta_coder_decodes_each_lineage_anchor_as_published(options, expected):
    anchor = SquareAnchors(**options).on_level(0, torch.zeros(1, 1, 2, 3))[1, 2]
    deltas = torch.tensor([0.25, -0.125, math.log(2), math.log(0.5), 0.1])
    assert DeltaCoder().decode(anchor, deltas).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "target", [(110, 56, 60, 15, -math.pi / 6), (110, 56, 15, 60, math.pi / 3)]
)
def test_delta_coder_swapped_sides_give_same_deltas(target):
    deltas = DeltaCoder().encode(torch.tensor([100, 50, 40, 20, math.pi / 6]), torch.tensor(target))
    assert deltas.tolist() == pytest.approx((0.2915, 0.0098, 0.4055, -0.2877, 0.6667), abs=1e-4)


@pytest.mark.parametrize("coder", [DeltaCoder(), DeltaCoder(**LE90), ElongationCoder()])
def test_coder_round_trip_restores_boxes(coder):
    anchors, targets = make_random_boxes(100), make_random_boxes(100)
    decoded = coder.decode(anchors, coder.encode(anchors, targets))
    assert min(map(compute_exact_iou, decoded, targets)) > 0.9999


def test_delta_coder_clamps_sides_without_reordering():
    decoded = DeltaCoder().decode(torch.tensor([0.0, 0, 1, 1, 0]), torch.tensor([0.0, 0, -9, 9, 0]))
    assert decoded.tolist() == pytest.approx([0, 0, 0.016, 62.5, 0], abs=1e-4)


def test_elongation_coder_deltas_equal_log_covariance():
    boxes = make_random_boxes(30).double()
    deltas = ElongationCoder().encode(torch.tensor([0.0, 0, 1, 1, 0]).double(), boxes)
    for box, (x, y, size, e1, e2) in zip(boxes, deltas.tolist(), strict=True):
        corners = shapely.get_coordinates(box_to_shapely(box))[:4] - (x, y)
        logarithm = torch.tensor([[size + e1, e2], [e2, size - e1]], dtype=torch.float64)
        assert_close(torch.matrix_exp(2 * logarithm).numpy(), corners.T @ corners)


def test_elongation_coder_deltas_are_continuous_in_angle():
    rotating_boxes = torch.tensor([[5, 5, 40, 10, theta] for theta in np.arange(-4, 4, 0.01)])
    deltas = ElongationCoder().encode(torch.tensor([0.0, 0, 32, 32, 0]), rotating_boxes)
    assert deltas.diff(dim=0).abs().max() < 0.015


@pytest.mark.parametrize("delta", [0.0, 1e-30, 1e4, -1e4])
def test_elongation_coder_zero_or_extreme_deltas_have_finite_gradients(delta):
    deltas = torch.full((5,), delta, requires_grad=True)
    box = ElongationCoder().decode(torch.tensor([0.0, 0, 32, 32, 0]), deltas)
    box.sum().backward()
    assert box.isfinite().all() and box[2:4].min() > 0 and deltas.grad.isfinite().all()


def test_delta_coder_applies_image_frame_and_stds():
    coder = DeltaCoder(in_anchor_frame=False, stds=(0.1, 0.2, 1, 1, 0.5))
    anchors, boxes = make_random_boxes(20).double(), make_random_boxes(20).double()
    deltas = coder.encode(anchors, boxes)
    assert_close(deltas[:, 1] * 0.2, (boxes - anchors)[:, 1] / anchors[:, 3])
    assert_close(coder.encode(anchors, coder.decode(anchors, deltas)), deltas)


@pytest.mark.parametrize("squares", [False, True])
def test_direction_coder_round_trip_restores_boxes(squares):
    anchors, boxes = make_random_boxes(40), make_random_boxes(40)
    boxes[:, 3] = boxes[:, 2 if squares else 3]
    decoded = DIRECTION_CODER.decode(anchors, DIRECTION_CODER.encode(anchors, boxes))
    assert min(map(compute_exact_iou, boxes.numpy(), decoded.numpy())) > 1 - 1e-5
    assert (decoded[:, 2] >= decoded[:, 3]).all()


def test_direction_coder_swapped_sides_give_same_deltas():
    anchors, boxes = make_random_boxes(40), make_random_boxes(40)
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    assert_close(DIRECTION_CODER.encode(anchors, swapped), DIRECTION_CODER.encode(anchors, boxes))


def test_direction_coder_noisy_deltas_preserve_square_direction():
    boxes = torch.tensor([0.0, 0, 30, 30, 0]).repeat(200, 1)
    anchors, boxes[:, 4] = boxes.clone(), torch.linspace(-2, 2, 200)
    decoded = DIRECTION_CODER.decode(
        anchors, DIRECTION_CODER.encode(anchors, boxes) + 0.02 * torch.randn(200, 7)
    )
    error = (decoded[:, 4] - boxes[:, 4] + math.pi / 4) % (math.pi / 2) - math.pi / 4
    assert error.abs().max() < math.radians(5)


def test_direction_coder_zero_deltas_have_finite_gradient():
    deltas = torch.zeros(1, 7, requires_grad=True)
    DIRECTION_CODER.decode(torch.tensor([[0.0, 0, 32, 32, 0]]), deltas).sum().backward()
    assert deltas.grad.isfinite().all()
