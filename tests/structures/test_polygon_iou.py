"""The polygon IoU, against known values, shapely and the DOTA devkit's algorithm."""

import numpy as np
import pytest
import shapely

from s2anet.structures import polygon_iou
from s2anet.structures.polygon_iou import compute_paired_iou, find_overlapping_pairs
from tests.evaluation import devkit_rule
from tests.support.scenes import get_corners

SQUARE = [(0, 0), (4, 0), (4, 4), (0, 4)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([(0, 0), (4, 0), (1, 1), (0, 4)], 4 / 16),  # a dart
        ([(0, 0), (4, 0), (4, 4), (4, 4)], 8 / 16),  # a corner twice
        ([(0, 0), (9, 0), (4, 0), (0, 4)], 8 / 16),  # a triangle with a spike along its edge
        ([(0, 0), (4, 4), (2, 2), (1, 1)], 0),  # a line
        ([(0, 0), (4, 0), (0, 4), (4, 4)], 0),  # a bow tie whose loops cancel
        ([(0, 0), (4, 0), (1, 6), (3, 6)], 8 / (6 + 16 - 8)),  # loops of 8, inside, and -2
    ],
)
def test_paired_iou_irregular_shapes_in_any_corner_order_match_expected(shape, expected):
    rings = np.float64(shape), np.float64(shape[::-1])
    orders = np.array([np.roll(ring, k, axis=0) for ring in rings for k in range(4)])
    squares = np.float64([SQUARE] * 8)
    assert compute_paired_iou(orders, squares) == pytest.approx([expected] * 8)
    assert compute_paired_iou(squares, orders) == pytest.approx([expected] * 8)


@pytest.mark.parametrize("on_a_grid", [False, True], ids=["anywhere", "touching"])
def test_paired_iou_random_points_match_devkit(on_a_grid):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 6, (2, 300, 4, 2)).round(0 if on_a_grid else 6)
    expected = np.array([devkit_rule.compute_polygon_iou(*pair) for pair in zip(a, b, strict=True)])
    finite = np.abs(expected) < 1e3  # the union of bow ties can be 0
    assert finite.sum() > 290 and (expected < 0).any()
    assert compute_paired_iou(a, b)[finite] == pytest.approx(expected[finite], rel=1e-6, abs=1e-7)


def test_find_overlapping_pairs_far_from_origin_matches_shapely(monkeypatch):
    monkeypatch.setattr(polygon_iou, "CHUNK_SIZE", 50)
    rng = np.random.default_rng(1)
    polygons = rng.uniform(0, 20, (80, 4, 2)) + rng.uniform(30_000, 30_040, (80, 1, 2))
    polygons = polygons[shapely.is_valid(shapely.polygons(polygons))]
    shapes = shapely.polygons(polygons)
    intersection = shapely.area(shapely.intersection(shapes[:, None], shapes))
    i, j, iou = find_overlapping_pairs(polygons, polygons)
    actual = np.zeros_like(intersection)
    actual[i, j] = iou
    assert actual == pytest.approx(
        intersection / shapely.area(shapely.union(shapes[:, None], shapes)), abs=1e-9
    )


def test_paired_iou_half_box_is_exactly_half():
    angles = [*np.linspace(0, np.pi, 61), 1e-9, 1e-15]
    full, half = (np.array([get_corners((900, 700, w, 9, a)) for a in angles]) for w in (40, 20))
    assert set(compute_paired_iou(full, half)) == {0.5}
    assert set(compute_paired_iou(full, full)) == {1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e300])
def test_find_overlapping_pairs_points_and_extreme_values_give_no_pairs(value):
    degenerate = np.float64([SQUARE, np.full((4, 2), value)])
    degenerate[0, 1:3] = value
    degenerate[0, 3] = degenerate[0, 0]
    assert not find_overlapping_pairs(degenerate, np.vstack([degenerate, [SQUARE]]))[2].size
