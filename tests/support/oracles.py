"""Slow, straightforward implementations that tests compare with. They do not import s2anet."""

import math

import numpy as np
import shapely
import torch
from shapely import affinity


def box_to_shapely(box):
    """Return the (cx, cy, w, h, theta) `box` as a shapely polygon."""
    cx, cy, w, h, theta = map(float, box)
    axis_aligned = shapely.box(-w / 2, -h / 2, w / 2, h / 2)
    return affinity.translate(
        affinity.rotate(axis_aligned, theta, (0, 0), use_radians=True), cx, cy
    )


def compute_polygon_iou(a, b, mode):
    """Return the IoU of two polygons or, if `mode` is "iof", their intersection over `a`."""
    # Snapping to a fine grid makes GEOS robust on edges that almost coincide.
    intersection = shapely.intersection(a, b, grid_size=1e-10).area if a.intersects(b) else 0
    return intersection / (a.area if mode == "iof" else a.area + b.area - intersection)


def compute_exact_iou(a, b, mode="iou"):
    """Return `compute_polygon_iou` of the rotated boxes `a` and `b`."""
    return compute_polygon_iou(box_to_shapely(a), box_to_shapely(b), mode)


def compute_iou_matrix(a, b, mode="iou"):
    """Return the (len(a), len(b)) overlaps of two sets of rotated boxes."""
    a, b = list(map(box_to_shapely, a)), list(map(box_to_shapely, b))
    overlaps = [[compute_polygon_iou(p, q, mode) for q in b] for p in a]
    return np.array(overlaps).reshape(len(a), len(b))


def make_random_boxes(count, extent=100, sides=(2, 50)):
    """Return `count` random boxes, with centers in [0, extent] and sides in the range `sides`."""
    low = torch.tensor([0, 0, sides[0], sides[0], -math.pi])
    high = torch.tensor([extent, extent, sides[1], sides[1], math.pi])
    return low + torch.rand(count, 5) * (high - low)


def sample_bilinear(image, x, y):
    """Return the channels of a (C, H, W) `image` at one point, with zeros outside the image."""
    value = image[:, 0, 0] * 0
    left, top = math.floor(x.detach()), math.floor(y.detach())
    for row, weight_y in ((top, top + 1 - y), (top + 1, y - top)):
        for column, weight_x in ((left, left + 1 - x), (left + 1, x - left)):
            if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]:
                value = value + image[:, row, column] * weight_x * weight_y
    return value
