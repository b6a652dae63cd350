"""The rotated box convention, and conversions between boxes and four-corner polygons.

A box is (cx, cy, w, h, theta). Lengths are in pixels, and theta is in radians, clockwise on the
screen from the x axis. The origin is the image's top left corner, x points right and y points down,
so an image of W x H pixels spans [0, W] x [0, H]. The w side runs along u = (cos theta, sin theta)
and the h side along v = (-sin theta, cos theta).

    +------------> x          1 .
    |                        /    ` .           corner 1 = c - w/2 u - h/2 v
    |                     4 .    c    ` . 2     corner 2 = c + w/2 u - h/2 v
    |                         ` .  ` .   /      corner 3 = c + w/2 u + h/2 v
    v                             ` . ` u       corner 4 = c - w/2 u + h/2 v
    y                                 3

The same rectangle can be written with theta + pi, or with w and h swapped and theta + pi/2. Its
long-side form is the one with w >= h and theta in an angle range: [-pi/4, 3pi/4) for "le135", or
[-pi/2, pi/2) for "le90".
"""

import math
from typing import Literal, TypeVar, get_args

import numpy as np
import shapely

# The lower bound of each angle range. Every published S2A-Net uses le135.
ANGLE_RANGES = {"le135": -math.pi / 4, "le90": -math.pi / 2}

Angles = TypeVar("Angles")
BoxFit = Literal["axis", "equal_area", "edge", "min_area"]


def wrap_angle(theta: Angles, angle_range: str = "le135") -> Angles:
    """Add the multiple of pi that brings `theta`, an array or a tensor, into `angle_range`."""
    start = ANGLE_RANGES[angle_range]
    return (theta - start) % math.pi + start  # type: ignore[operator, return-value]


def boxes_to_polygons(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 5) `boxes` to (n, 4, 2) corners, in the order of the module's drawing."""
    cx, cy, w, h, theta = np.asarray(boxes, dtype=np.float64).T[:5, ..., None]
    along, across = w * [-0.5, 0.5, 0.5, -0.5], h * [-0.5, -0.5, 0.5, 0.5]
    cos, sin = np.cos(theta), np.sin(theta)
    return np.stack([cx + along * cos - across * sin, cy + along * sin + across * cos], axis=-1)


def polygons_to_boxes(polygons: np.ndarray, fit: BoxFit = "edge") -> np.ndarray:
    """Convert (n, 4, 2) `polygons` to (n, 5) boxes in long-side form.

    All values of `fit` agree on rectangles. On other quadrilaterals:

    - "edge", the S2A-Net authors' fit, takes the sides from the first two edges and the center
      from the first diagonal.
    - "min_area", mmrotate's fit, gives the smallest enclosing rectangle.
    - "axis" gives the enclosing rectangle along the longer midline. A midline joins the midpoints
      of opposite edges.
    - "equal_area" has that midline as its axis and the polygon's area, so its IoU with an
      irregular polygon is higher than that of an enclosing box.
    """
    if fit in ("axis", "equal_area"):
        longer, shorter = _compute_midlines(polygons)
        theta = np.arctan2(longer[:, 1], longer[:, 0])
        if fit == "axis":
            return enclose_points(polygons, theta)
        width = np.abs(shorter[:, 1] * np.cos(theta) - shorter[:, 0] * np.sin(theta))
        length = np.linalg.norm(longer, axis=1)
        return np.column_stack([polygons.mean(axis=1), length, width, wrap_angle(theta)])
    if fit == "min_area":
        polygons = fit_min_area_rectangles(shapely.multipoints(polygons))
    elif fit != "edge":
        raise ValueError(f"fit must be one of {get_args(BoxFit)}, got {fit!r}")
    p1, p2, p3, p4 = polygons.transpose(1, 0, 2)
    first, second = np.linalg.norm(p2 - p1, axis=1), np.linalg.norm(p3 - p2, axis=1)
    dx, dy = np.where((first > second)[:, None], p2 - p1, p4 - p1).T
    sides = np.maximum(first, second), np.minimum(first, second)
    return np.column_stack([(p1 + p3) / 2, *sides, wrap_angle(np.arctan2(dy, dx))])


def _compute_midlines(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 2) vectors between the midpoints of opposite edges, the longer one first."""
    edges = np.roll(polygons, -1, axis=1) - polygons
    first, second = (edges[:, 0] - edges[:, 2]) / 2, (edges[:, 1] - edges[:, 3]) / 2
    in_order = (np.linalg.norm(first, axis=1) >= np.linalg.norm(second, axis=1))[:, None]
    return np.where(in_order, first, second), np.where(in_order, second, first)


def enclose_points(points: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Return (n, 5) long-side boxes around (n, k, 2) `points`, with a side along (n,) `theta`."""
    cos, sin = np.cos(theta), np.sin(theta)
    axes = np.stack([cos, sin, -sin, cos], axis=-1).reshape(-1, 2, 2)
    projections = np.einsum("nkx,nax->nka", points, axes)
    low, high = projections.min(axis=1), projections.max(axis=1)
    centers, (w, h) = np.einsum("na,nax->nx", (low + high) / 2, axes), (high - low).T
    theta = wrap_angle(np.where(w >= h, theta, theta + math.pi / 2))
    return np.column_stack([centers, np.maximum(w, h), np.minimum(w, h), theta])


def fit_min_area_rectangles(shapes: np.ndarray) -> np.ndarray:
    """Return the (n, 4, 2) corners of the smallest rectangle around each of n shapely `shapes`."""
    outlines = map(shapely.get_coordinates, shapely.oriented_envelope(shapes))
    # A shape with no area gives a line or a point, whose last corner is repeated.
    corners = [points[np.minimum(range(4), len(points) - 1)] for points in outlines]
    return np.array(corners).reshape(-1, 4, 2)
