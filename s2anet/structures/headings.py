"""Headings: the directions in which objects face.

A heading is measured like a box's theta (see `boxes`), in [0, 2 pi), and NaN means that the object
has none. It is normal to one of the box's four sides, the front. In a polygon, the front is the
edge from the first corner to the second.
"""

import math

import numpy as np

HALF_PI, TWO_PI = math.pi / 2, 2 * math.pi


def polygons_to_headings(polygons: np.ndarray) -> np.ndarray:
    """Return the (n,) headings of (n, 4, 2) `polygons`, which may have either winding order."""
    dx, dy = (polygons[:, :2] - polygons[:, 2:]).sum(axis=1).T
    return np.arctan2(dy, dx) % TWO_PI


def snap_headings(headings: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Round (n,) `headings` to the nearest side of (n, 5) `boxes`, as after a resize or a merge."""
    theta = boxes[:, 4]
    return (theta + np.round((headings - theta) / HALF_PI) * HALF_PI) % TWO_PI


def reorder_corners_by_heading(polygons: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """Roll the corners of (n, 4, 2) `polygons` so that their first edges face (n,) `headings`."""
    candidates = [np.roll(polygons, -k, axis=1) for k in range(4)]
    errors = np.stack([compute_angle_error(polygons_to_headings(x), headings) for x in candidates])
    return np.stack(candidates)[np.nan_to_num(errors).argmin(axis=0), np.arange(len(polygons))]


def compute_angle_error(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the absolute difference of the angles `first` and `second`, in [0, pi] radians."""
    return np.abs((first - second + math.pi) % TWO_PI - math.pi)
