"""Repair of labeled polygons."""

import numpy as np
import shapely

from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.polygons import fix_self_intersections, repair_polygons, to_shapes


def test_repair_polygons_random_polygons_match_shapely():
    polygons = np.random.default_rng(0).integers(0, 5, (3000, 4, 2)).astype(float)
    repaired, reordered, degenerate = repair_polygons(polygons)
    assert (repaired == fix_self_intersections(polygons)).all()
    assert not reordered[shapely.is_valid(shapely.polygons(polygons))].any()
    thin = polygons_to_boxes(repaired, "edge")[:, 3] < 0.01
    assert (degenerate == (thin | (shapely.area(to_shapes(repaired)) == 0))).all()
