"""Tests of AP against known values and the devkit reference."""

import numpy as np
import pytest

from s2anet.structures.records import GroundTruth
from tests.evaluation import devkit_rule
from tests.evaluation.helpers import CLASSES, evaluate, make_random_dataset, make_strips
from tests.support.readers_detections import build_quad_detections


def evaluate_strips(objects, detections, difficult=(), **options):
    """Evaluate (left, right) spans. `detections` are sorted by descending score."""
    flags = np.isin(range(len(objects)), difficult).astype(int)
    labels = GroundTruth(make_strips(objects), np.full(len(objects), "ship"), flags)
    scores = -np.arange(len(detections))
    pred_instances = build_quad_detections(
        make_strips(detections), np.full(len(detections), "ship"), scores
    )
    return evaluate({"a": labels}, {"a": pred_instances}, ["plane", "ship"], **options)


def compute_area_ap(*args, **options):
    return evaluate_strips(*args, **options)["classes"]["ship"]["AP50_area"]


def test_voc07_and_area_ap_match_known_values():
    result = evaluate_strips([(0, 10), (20, 30)], [(0, 10), (50, 60), (20, 27)])
    ship = result["classes"]["ship"]
    assert ship["AP50_area"] == pytest.approx(0.5 + 0.5 * 2 / 3)
    assert ship["AP50_voc07"] == result["mAP"] == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert ship["AP75_voc07"] == pytest.approx(6 / 11)
    assert result["classes_without_objects"] == ["plane"]


def test_matching_iou_equal_to_threshold_is_false_positive():
    assert compute_area_ap([(0, 10)], [(0, 5)]) == 0
    assert compute_area_ap([(0, 10)], [(0, 5.01)]) == 1


def test_matching_duplicate_does_not_fall_back_to_second_object():
    assert compute_area_ap([(0, 10), (2, 12)], [(0, 10), (0.5, 10.5)]) == 0.5


def test_matching_difficult_objects_are_ignored_unless_counted():
    case = [(0, 10), (20, 30)], [(0, 10), (0, 10), (20, 30)]
    assert compute_area_ap(*case, difficult=[0]) == 1
    assert compute_area_ap(*case, difficult=[0], count_difficult=True) == pytest.approx(
        0.5 + 0.5 * 2 / 3
    )


def test_voc07_recall_of_three_tenths_misses_sample_point_as_in_devkit():
    spans = [(20 * k, 20 * k + 10) for k in range(10)]
    assert evaluate_strips(spans, spans[:3])["mAP"] == pytest.approx(3 / 11)


def test_map_is_zero_without_detections_and_none_without_objects():
    assert evaluate_strips([(0, 10)], [])["mAP"] == 0
    assert evaluate_strips([], [(0, 10)])["mAP"] is None


def test_task2_truncates_labels_and_uses_inclusive_bounds():
    # The object becomes 10 pixels wide, and the detections 5 and 5.1.
    assert compute_area_ap([(0.9, 9.9)], [(0, 4)], task=2) == 0
    assert compute_area_ap([(0.9, 9.9)], [(0, 4.1)], task=2) == 1


@pytest.mark.parametrize(("task", "count_difficult"), [(1, False), (1, True), (2, False)])
def test_ap_metrics_match_devkit_reference(task, count_difficult):
    labels, pred_instances = make_random_dataset(seed=task + 2 * count_difficult)
    result = evaluate(labels, pred_instances, CLASSES, count_difficult, task)
    for name in CLASSES:
        expected = devkit_rule.compute_aps(labels, pred_instances, name, count_difficult, task)
        assert 0 < expected["AP75_area"] < expected["AP50_area"] < 1
        assert {key: result["classes"][name][key] for key in expected} == pytest.approx(expected)
    for key, mean in result["means"].items():
        assert mean == pytest.approx(np.mean([row[key] for row in result["classes"].values()]))
