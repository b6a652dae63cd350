"""Intersection, clipping and repair of quadrilaterals, which may be concave or wind either way."""

from typing import NamedTuple

import numpy as np
import shapely

from s2anet.structures import boxes
from s2anet.structures.boxes import BoxFit, boxes_to_polygons, polygons_to_boxes

MIN_SIDE = 0.01  # in pixels; a thinner box has no usable log-size target


class RepairResult(NamedTuple):
    """The repaired (n, 4, 2) polygons, and (n,) masks of the reordered and the degenerate ones."""

    polygons: np.ndarray
    is_reordered: np.ndarray
    is_degenerate: np.ndarray


def to_shapes(polygons: np.ndarray) -> np.ndarray:
    """Convert (n, 4, 2) `polygons` to valid shapely geometries, which are safe to intersect."""
    shapes = shapely.polygons(polygons)
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    return shapes


def find_intersections(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the pairs of shapely geometries from `a` and `b` whose intersection has an area.

    Returns:
        The indices i into `a`, the indices j into `b`, and the area shared by a[i] and b[j].
    """
    i, j = shapely.STRtree(b).query(a, predicate="intersects")
    areas = shapely.area(shapely.intersection(a[i], b[j]))
    return i[areas > 0], j[areas > 0], areas[areas > 0]


def bounds_to_polygons(bounds: np.ndarray) -> np.ndarray:
    """Convert (n, 4) `bounds` (xmin, ymin, xmax, ymax) to corners, clockwise from the top left."""
    return bounds[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def to_rectangle(clipped: shapely.Geometry, original: np.ndarray) -> np.ndarray:
    """Return (4, 2) corners around `clipped`, at the angle of the (4, 2) polygon `original`."""
    theta = polygons_to_boxes(original[None], "axis")[:, 4]
    return boxes_to_polygons(boxes.enclose_points(shapely.get_coordinates(clipped)[None], theta))[0]


def to_quadrilateral(clipped: shapely.Geometry, original: np.ndarray) -> np.ndarray:
    """Approximate `clipped` by (4, 2) corners, in the order closest to the polygon `original`.

    As in the DOTA devkit, a fifth corner is removed by collapsing the shortest edge to its
    midpoint. The devkit drops other shapes. Here further corners are removed the same way, and the
    remaining shapes get their smallest enclosing rectangle.
    """
    corners = shapely.get_coordinates(clipped)[:-1]
    if clipped.geom_type != "Polygon" or len(corners) < 4:
        corners = boxes.fit_min_area_rectangles(np.array([clipped]))[0]
    while len(corners) > 4:
        shortest = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1).argmin()
        corners = np.roll(corners, -shortest, axis=0)
        corners = np.vstack([corners[:2].mean(axis=0), corners[2:]])
    orders = [np.roll(ring, k, axis=0) for ring in (corners, corners[::-1]) for k in range(4)]
    return min(orders, key=lambda order: float(np.square(order - original).sum()))


def fix_self_intersections(polygons: np.ndarray) -> np.ndarray:
    """Sort the corners of each self-intersecting one of (n, 4, 2) `polygons` by angle."""
    invalid = ~shapely.is_valid(shapely.polygons(polygons))
    dx, dy = np.moveaxis(polygons - polygons.mean(axis=1, keepdims=True), -1, 0)
    order = np.where(invalid[:, None], np.arctan2(dy, dx).argsort(axis=1), np.arange(4))
    return np.take_along_axis(polygons, order[..., None], axis=1)


def repair_polygons(polygons: np.ndarray, fit: BoxFit = "edge") -> RepairResult:
    """Fix self-intersections in (n, 4, 2) `polygons`, and flag those that cannot be trained on.

    A polygon is degenerate if it has no area, or if its box under `fit` is thinner than MIN_SIDE.
    """
    repaired, degenerate = polygons.copy(), np.zeros(len(polygons), dtype=bool)
    if (nonconvex := ~_is_convex(polygons)).any():  # only these need shapely, which is slow
        repaired[nonconvex] = fix_self_intersections(polygons[nonconvex])
        degenerate[nonconvex] = shapely.area(to_shapes(repaired[nonconvex])) < MIN_SIDE**2
    degenerate |= polygons_to_boxes(repaired, fit)[:, 3] < MIN_SIDE
    return RepairResult(repaired, (repaired != polygons).any(axis=(1, 2)) & ~degenerate, degenerate)


def _is_convex(polygons: np.ndarray) -> np.ndarray:
    """Return a mask of the `polygons` whose edge cross products have one sign, and are not tiny."""
    edges = polygons[:, [1, 2, 3, 0]] - polygons
    cross = edges[..., 0] * edges[:, [1, 2, 3, 0], 1] - edges[..., 1] * edges[:, [1, 2, 3, 0], 0]
    return np.all(cross > MIN_SIDE, axis=1) | np.all(cross < -MIN_SIDE, axis=1)
