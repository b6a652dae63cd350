"""Tests of the dataset audit's class name and tiling recommendations."""

from collections import Counter

import numpy as np
import pytest

from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.datasets.audit.class_checks import check_class_names, group_similar_names
from s2anet.datasets.audit.statistics import measure_sizes
from s2anet.datasets.tiling.tile_labels import cut_labels
from s2anet.structures.polygons import bounds_to_polygons
from s2anet.structures.records import GroundTruth
from s2anet.structures.tiling_policy import TilingPolicy


def test_similar_names_groups_misspellings():
    names = ["car", "truck", "truvk", "feright car", "feright_car", "feright", "bus", "van"]
    names += ["ship", "ships", "plane", "palne"]
    assert group_similar_names(names) == [
        *(["feright", "feright car", "feright_car"], ["palne", "plane"]),
        *(["ship", "ships"], ["truck", "truvk"]),
    ]


def test_class_name_check_accepts_distinct_names():
    names = [*DOTA_CLASSES, "car", "cat", "A320", "A330", "Boeing 737", "Boeing 747", "other"]
    names += ["type a", "type b", "小型车辆", "大型车辆", "1", "11", "dry cargo ship"]
    assert check_class_names(Counter(names)) == []


@pytest.mark.parametrize(
    "name", ["DontCare", "don't care", "ignored_regions", "__background__", "*"]
)
def test_class_name_check_reports_placeholders(name):
    (issue,) = check_class_names(Counter(["ship", name]))
    assert issue.kind == "placeholder class" and repr(name) in issue.detail


@pytest.mark.parametrize(
    ("side", "extent"), [(600, 300), (1500, 700), (3000, 40), (3000, 250), (4000, 900)]
)
def test_recommended_tiling_leaves_every_object_untruncated(side, extent):
    starts = np.random.default_rng(0).uniform(0, side - extent, (200, 2))
    polygons, names = bounds_to_polygons(np.c_[starts, starts + extent]), np.full(200, "ship")
    sizes = measure_sizes(np.array([[side, side]]), polygons, names)
    assert sizes.objects["median"] == extent and sizes.images["largest"] == [side, side]
    tiling, objects = (
        TilingPolicy(**sizes.tiling, min_visible=0.999),
        GroundTruth(polygons, names, np.zeros(200)),
    )
    visible_masks = [
        cut_labels(tiling, objects, tiling.make_windows(side, side, s))[1] for s in tiling.scales
    ]
    assert np.any(visible_masks, axis=0).all()
