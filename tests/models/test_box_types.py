"""Tests of the mmdet box type for rotated boxes."""

import numpy as np
import shapely
import torch
from torch.testing import assert_close

from s2anet.models import RotatedBoxes
from tests.support.oracles import box_to_shapely, make_random_boxes


def test_rotated_boxes_containment_matches_shapely():
    boxes, points = RotatedBoxes(make_random_boxes(40)), torch.rand(60, 2) * 100
    shapes = np.array([box_to_shapely(box) for box in boxes.tensor])
    inside = shapely.contains_xy(shapes, *points.numpy().T[..., None])
    np.testing.assert_array_equal(boxes.find_inside_points(points), inside)
    is_contained = shapely.box(0, 0, 100, 70).contains(shapes)
    np.testing.assert_array_equal(boxes.is_inside((70, 100), all_inside=True), is_contained)


def test_rotated_boxes_from_masks_are_enclosing_rectangles():
    from mmdet.structures.mask import BitmapMasks

    masks = np.zeros((2, 8, 12), dtype=np.uint8)
    masks[0, 2:4, 1:9] = 1
    boxes = RotatedBoxes.from_instance_masks(BitmapMasks(masks, 8, 12))
    assert_close(boxes.tensor, torch.tensor([[5.0, 3, 8, 2, 0], [0] * 5]))
