"""Box and polygon conversions, clipping and sliding windows."""

import math

import numpy as np
import pytest
import shapely

from s2anet.structures.boxes import boxes_to_polygons, polygons_to_boxes, wrap_angle
from s2anet.structures.polygon_iou import find_overlapping_pairs, select_best_pairs
from s2anet.structures.polygons import fix_self_intersections, to_quadrilateral
from s2anet.structures.windows import Window, make_sliding_windows
from tests.support import oracles

SQUARE = np.array([[0.0, 0], [4, 0], [4, 4], [0, 4]])


def test_boxes_to_polygons_positive_angle_rotates_clockwise():
    (polygon,) = boxes_to_polygons(np.array([[10, 20, 8, 2, math.pi / 2]]))
    np.testing.assert_allclose(polygon, [[11, 16], [11, 24], [9, 24], [9, 16]])


@pytest.mark.parametrize("fit", ["axis", "equal_area", "edge", "min_area"])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0], [3, 2, 1, 0]])
def test_polygons_to_boxes_rectangles_give_long_side_form(fit, order):
    boxes = oracles.make_random_boxes(50).numpy()
    fitted = polygons_to_boxes(boxes_to_polygons(boxes)[:, order], fit)
    assert min(map(oracles.compute_exact_iou, boxes, fitted)) > 1 - 1e-6
    assert (fitted[:, 2] >= fitted[:, 3]).all()
    assert ((fitted[:, 4] >= -math.pi / 4) & (fitted[:, 4] < 3 * math.pi / 4)).all()


def test_polygons_to_boxes_trapezoid_depends_on_fit():
    trapezoid = np.array([[[0.0, 0], [10, 0], [10, 2], [0, 3]]])
    np.testing.assert_allclose(polygons_to_boxes(trapezoid), [[5, 1, 10, 2, 0]])
    fitted = polygons_to_boxes(trapezoid, "min_area")
    np.testing.assert_allclose(fitted, [[5, 1.5, 10, 3, 0]], atol=1e-9)


@pytest.mark.parametrize("fit", ["axis", "equal_area", "edge", "min_area"])
def test_polygons_to_boxes_accepts_empty_and_degenerate_input(fit):
    assert polygons_to_boxes(np.zeros((0, 4, 2)), fit).shape == (0, 5)
    assert polygons_to_boxes(np.array([SQUARE * 0, SQUARE * (1, 0)]), fit)[:, 3].tolist() == [0, 0]


def test_axis_fit_encloses_polygon_and_follows_taper():
    taper = np.array([[[0.0, -4], [30, -1], [30, 1], [0, 4]]])
    for first in range(4):
        fitted = polygons_to_boxes(np.roll(taper, first, axis=1), "axis")
        np.testing.assert_allclose(fitted, [[15, 0, 30, 8, 0]], atol=1e-9)
    shapes = fix_self_intersections(np.random.default_rng(0).uniform(0, 50, (200, 4, 2)))
    boxes = shapely.polygons(boxes_to_polygons(polygons_to_boxes(shapes, "axis")))
    assert shapely.covers(shapely.buffer(boxes, 1e-6), shapely.multipoints(shapes)).all()


def test_equal_area_fit_preserves_area_and_has_higher_iou_than_axis_fit():
    taper = np.array([[[0.0, -4], [30, -1], [30, 1], [0, 4]]])
    for first in range(4):
        fitted = polygons_to_boxes(np.roll(taper, first, axis=1), "equal_area")
        np.testing.assert_allclose(fitted, [[15, 0, 30, 5, 0]], atol=1e-9)
    rng = np.random.default_rng(0)
    boxes = rng.uniform((0, 0, 30, 12, -3), (99, 99, 60, 20, 3), (200, 5))
    corners = boxes_to_polygons(boxes) + rng.uniform(-3, 3, (200, 4, 2))
    shapes = shapely.polygons(corners)
    equal_area, axis = (
        shapely.polygons(boxes_to_polygons(polygons_to_boxes(corners, fit)))
        for fit in ("equal_area", "axis")
    )
    np.testing.assert_allclose(shapely.area(equal_area), shapely.area(shapes))
    equal_area_iou, axis_iou = (
        shapely.area(x & shapes) / shapely.area(x | shapes) for x in (equal_area, axis)
    )
    assert (equal_area_iou > axis_iou).mean() > 0.95


def test_wrap_angle_ranges_are_half_open():
    assert wrap_angle(3 * math.pi / 4) == pytest.approx(-math.pi / 4)
    assert wrap_angle(-1.0) == pytest.approx(math.pi - 1)
    assert wrap_angle(2.0, "le90") == pytest.approx(2 - math.pi)


def test_select_best_pairs_handles_concave_reversed_and_degenerate_polygons():
    dart = np.array([[0.0, 0], [4, 0], [1, 1], [0, 4]])
    a = np.array([dart, SQUARE[::-1], SQUARE * 0, SQUARE + 9])
    b = np.array([SQUARE * 0, SQUARE, SQUARE])
    iou, index = select_best_pairs(len(a), *find_overlapping_pairs(a, b))
    assert iou.tolist() == [0.25, 1, 0, 0]
    assert index.tolist() == [1, 1, -1, -1]


def test_fix_self_intersections_reorders_only_crossed_polygons():
    dart = np.array([[0.0, 4], [1, 1], [4, 0], [0, 0]])
    fixed = fix_self_intersections(np.array([SQUARE[[0, 2, 1, 3]], dart]))
    assert shapely.Polygon(fixed[0]).area == 16
    np.testing.assert_array_equal(fixed[1], dart)


def test_to_quadrilateral_pentagon_collapses_shortest_edge():
    pentagon = shapely.Polygon([[0, 4], [3, 4], [4, 3], [4, 0], [0, 0]])
    assert to_quadrilateral(pentagon, SQUARE).tolist() == [[0, 0], [4, 0], [3.5, 3.5], [0, 4]]


@pytest.mark.parametrize("side_count", [3, 6, 8])
def test_to_quadrilateral_any_side_count_gives_valid_polygon(side_count):
    angles = np.arange(side_count) * 2 * math.pi / side_count
    clipped = shapely.Polygon(2 + 2 * np.column_stack([np.cos(angles), np.sin(angles)]))
    fitted = shapely.Polygon(to_quadrilateral(clipped, SQUARE))
    assert fitted.is_valid and fitted.intersection(clipped).area > 0.5 * clipped.area


def test_make_sliding_windows_last_window_ends_at_edge():
    assert make_sliding_windows(2000, 700, 1024, 200) == [
        Window(x, 0, 1024, 700) for x in (0, 824, 976)
    ]
    assert [w.x for w in make_sliding_windows(1848, 10, 1024, 200)] == [0, 824]
    assert make_sliding_windows(2000, 700, 1024, 200, 0.5) == [Window(0, 0, 1000, 350, 0.5)]
