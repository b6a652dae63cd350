"""The IoU of arbitrary quadrilaterals, as the DOTA devkit defines it.

Each quadrilateral is first oriented so that its signed area is not negative. The intersection is
the integral of the product of the two winding numbers, and the union is the sum of the signed areas
minus the intersection. For convex, concave and self-touching shapes this is the standard IoU. Where
edges cross, the smaller loop counts negatively, so the IoU may lie outside [0, 1].
"""

import numpy as np
import shapely

# IoUs are rounded, so that floating-point error cannot break a tie or lift 0.5 over the threshold.
DECIMALS = 10
CHUNK_SIZE = 2048  # polygon pairs whose 16 edge pairs fit in the CPU cache


def compute_signed_areas(polygons: np.ndarray) -> np.ndarray:
    """Return the (n,) areas of (n, 4, 2) `polygons`, positive if clockwise on the screen."""
    first, second = polygons[:, 2] - polygons[:, 0], polygons[:, 3] - polygons[:, 1]
    return (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2


def find_overlapping_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the pairs of (n, 4, 2) polygons `a` and (m, 4, 2) polygons `b` with a positive IoU.

    Returns:
        The indices i into `a`, the indices j into `b`, and the IoU of a[i] and b[j].
    """
    i, j = shapely.STRtree(_to_bounding_boxes(b)).query(_to_bounding_boxes(a))
    iou = np.zeros(len(i))
    for start in range(0, len(i), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        iou[chunk] = compute_paired_iou(a[i[chunk]], b[j[chunk]])
    return i[iou > 0], j[iou > 0], iou[iou > 0]


def select_best_pairs(
    count: int, i: np.ndarray, j: np.ndarray, iou: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce the output `i`, `j`, `iou` of `find_overlapping_pairs` to the best pair for each i.

    Returns:
        For each i below `count`, the highest IoU and the lowest j that has it. They are 0 and -1
        for an i without a pair.
    """
    best_iou, best_index = np.zeros(count), np.full(count, j.max(initial=0))
    np.maximum.at(best_iou, i, iou)
    is_best = iou == best_iou[i]
    np.minimum.at(best_index, i[is_best], j[is_best])
    return best_iou, np.where(best_iou > 0, best_index, -1)


@np.errstate(all="ignore")
def compute_paired_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (n,) IoUs of a[k] and b[k], for (n, 4, 2) polygons `a` and `b`.

    Two polygons without area give 0, where the devkit gives NaN.
    """
    area_a, area_b = compute_signed_areas(a), compute_signed_areas(b)
    intersection = _integrate_winding_product(a - a[:, :1], b - a[:, :1])
    intersection *= np.where((area_a < 0) == (area_b < 0), 1, -1)
    iou = intersection / (np.abs(area_a) + np.abs(area_b) - intersection)
    return np.where(np.abs(intersection) > 10.0**-DECIMALS, iou.round(DECIMALS), 0)


def _integrate_winding_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integrate the product of the winding numbers of a[k] and b[k] over the plane.

    A winding number is the signed count of the edges above a point. The integral therefore equals
    -1/2 times the sum, over all pairs of edges, of the signed area between the two edges.
    """
    edges_a, edges_b = _to_edges(a)[:, :, None], _to_edges(b)[:, None]
    left, right = np.maximum(edges_a[0], edges_b[0]), np.minimum(edges_a[1], edges_b[1])
    left_gap = _interpolate_y(edges_a, left) - _interpolate_y(edges_b, left)
    right_gap = _interpolate_y(edges_a, right) - _interpolate_y(edges_b, right)
    total = np.abs(left_gap) + np.abs(right_gap)
    # Twice the mean gap: of a trapezoid, or of two triangles where the edges cross.
    gap = np.where(left_gap * right_gap < 0, (left_gap**2 + right_gap**2) / total, total)
    areas = np.where(left < right, (right - left) * gap, 0) / 2
    return -(areas * edges_a[4] * edges_b[4]).sum(axis=(0, 1)) / 2


def _to_edges(polygons: np.ndarray) -> np.ndarray:
    """Return a (5, 4, n) array: each edge's left x, right x, y at left x, slope and direction."""
    x, y = np.ascontiguousarray(polygons.T)
    next_x, next_y = np.roll(x, -1, axis=0), np.roll(y, -1, axis=0)
    ends = np.minimum(x, next_x), np.maximum(x, next_x), np.where(x < next_x, y, next_y)
    return np.stack([*ends, (next_y - y) / (next_x - x), np.sign(next_x - x)])


def _interpolate_y(edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    left, _, y, slope, _ = edges
    return y + slope * (x - left)


def _to_bounding_boxes(polygons: np.ndarray) -> np.ndarray:
    corners = np.ascontiguousarray(polygons.transpose(1, 2, 0))
    return shapely.box(*corners.min(axis=0), *corners.max(axis=0))
