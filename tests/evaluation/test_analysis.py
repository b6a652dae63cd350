"""Tests of the error analysis in metrics.json."""

import json

import numpy as np
import pytest

from s2anet.evaluation.analysis import analyze_matches
from s2anet.evaluation.matching import match_detections
from s2anet.structures.records import GroundTruth
from tests.evaluation.helpers import CLASSES, evaluate, make_random_dataset, make_strips
from tests.support.readers_detections import build_quad_detections


def analyze_strips(objects, detections):
    """Analyze `objects` as (left, right, class) and `detections` as (left, right, class, score)."""
    names = [np.array([row[2] for row in rows], dtype=str) for rows in (objects, detections)]
    polygons = [make_strips([row[:2] for row in rows]) for rows in (objects, detections)]
    labels = GroundTruth(polygons[0], names[0], np.zeros(len(objects), dtype=int))
    pred_instances = build_quad_detections(
        polygons[1], names[1], np.array([row[3] for row in detections])
    )
    return analyze_matches(match_detections({"a": labels}, {"a": pred_instances}, CLASSES))


@pytest.fixture(scope="module")
def all_error_kinds():
    ships = [(100 * k, 100 * k + 10, "ship") for k in range(5)]
    return analyze_strips(
        [*ships, (500, 510, "plane"), (600, 610, "plane")],
        [
            (0, 10, "ship", 0.9),
            (0, 9, "ship", 0.8),  # a duplicate
            (100, 104, "ship", 0.7),  # loose
            (500, 510, "ship", 0.6),  # of the wrong class
            (900, 910, "ship", 0.5),  # on background
            (200, 210, "ship", 0.4),
            (300, 310, "ship", 0.3),
            (950, 960, "ship", 0.2),  # below the threshold
            (600, 610, "plane", 0.1),
        ],
    )


def test_confusion_matrix_and_thresholds_match_known_values(all_error_kinds):
    assert all_error_kinds["confusion"] == {
        "classes": ["plane", "ship"],
        "matrix": [[1, 1, 0], [0, 3, 2], [0, 3, 0]],
    }
    assert all_error_kinds["best_f1"]["classes"]["ship"] == pytest.approx(
        dict(threshold=0.3, f1=0.5, precision=3 / 7, recall=0.6, missed=2, false_alarms=4)
    )


def test_ap_losses_match_known_values(all_error_kinds):
    # Of the ship's 11 recalls, 3 need one true positive; the next 3 or 4 need three, and so on.
    steps = np.array(
        [3 + 3 * 3 / 7, 3 + 2 * 2 / 3 + 4 * 4 / 7, 3 + 6 * 4 / 6, 5 + 4 * 4 / 5, 9, 11]
    )
    losses = all_error_kinds["lost"]["classes"]
    assert list(losses["ship"]) == ["loose", "wrong_class", "duplicate", "background", "missed"]
    assert list(losses["ship"].values()) == pytest.approx(np.diff(steps / 11))
    assert losses["plane"]["wrong_class"] == pytest.approx(5 / 11)


def test_worst_errors_match_known_values(all_error_kinds):
    rows = [
        (error["kind"], error.get("detection", {}).get("score"), error.get("iou"))
        for error in all_error_kinds["worst_errors"]
    ]
    assert rows == [
        *[("loose", 0.7, 0.4), ("wrong_class", 0.6, 1), ("duplicate", 0.8, 0.9)],
        *[("background", 0.5, None), ("missed", None, None)],
        *[("missed", 0.6, 1), ("missed", 0.7, 0.4)],  # the first plane precedes the second ship
    ]


def test_size_bins_use_gt_for_true_positives_and_detection_for_false_positives():
    result = analyze_strips(  # strips are 2 high, so 128 long is a size of 16
        [(0, 120, "ship"), (200, 400, "ship")],
        [(500, 700, "ship", 0.9), (0, 140, "ship", 0.8), (200, 400, "ship", 0.7)],
    )
    rows = [(row["objects"], row["mAP"]) for row in result["by_size"]]
    assert rows == [(1, 1), (1, 0.5), (0, None), (0, None), (0, None)]
    assert [row["objects"] for row in result["by_aspect_ratio"]] == [0, 0, 0, 2]


@pytest.mark.parametrize("seed", range(4))
def test_analysis_fields_are_consistent(seed):
    labels, pred_instances = make_random_dataset(seed)
    result = analyze_matches(match_detections(labels, pred_instances, CLASSES))
    matrix = np.array(result["confusion"]["matrix"])
    for label, (name, row) in enumerate(result["classes"].items()):
        best, losses = result["best_f1"]["classes"][name], result["lost"]["classes"][name]
        assert min(losses.values()) >= 0 and sum(losses.values()) + row[
            "AP50_voc07"
        ] == pytest.approx(1)
        assert matrix[label].sum() == row["objects"] == matrix[label, label] + best["missed"]
        assert matrix[:, label].sum() == matrix[label, label] + best["false_alarms"]
        assert np.mean(result["curves"][name]["AP50"]) == pytest.approx(row["AP50_area"], abs=0.02)
    objects = sum(row["objects"] for row in result["classes"].values())
    for key in ("by_size", "by_aspect_ratio"):
        assert sum(row["objects"] for row in result[key]) == objects


@pytest.mark.parametrize("seed", range(3))
def test_best_threshold_maximizes_f1(seed):
    labels, pred_instances = make_random_dataset(seed)
    best = analyze_matches(match_detections(labels, pred_instances, CLASSES))["best_f1"]["classes"][
        "ship"
    ]

    def compute_f1(threshold):
        filtered = {
            scene: detections[detections.scores >= threshold]
            for scene, detections in pred_instances.items()
        }
        matches = match_detections(labels, filtered, ["ship"])
        true_positives, false_positives = (
            np.sum(matches.outcomes == 0),
            np.sum(matches.outcomes > 1),
        )
        return 2 * true_positives / (true_positives + false_positives + matches.is_counted.sum())

    assert best["f1"] == pytest.approx(compute_f1(best["threshold"]))
    assert best["f1"] == pytest.approx(max(compute_f1(k / 10) for k in range(11)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_analysis_nonfinite_boxes_are_false_positives_in_valid_json(value):
    labels, pred_instances = make_random_dataset(0)
    before = evaluate(labels, pred_instances, CLASSES)["mAP"]
    pred_instances["P0"].quads[:, 0] = value
    result = analyze_matches(match_detections(labels, pred_instances, CLASSES))
    assert 0 < json.loads(json.dumps(result, allow_nan=False))["mAP"] < before


def test_analysis_without_detections_misses_all_objects():
    result = analyze_strips([(0, 10, "ship")], [])
    assert result["lost"]["mean"]["missed"] == 1
    assert result["confusion"]["matrix"][1] == [0, 0, 1]
