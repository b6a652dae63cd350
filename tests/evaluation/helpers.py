"""Synthetic ground truth and detections for the evaluation tests."""

import numpy as np

from s2anet.evaluation.average_precision import compute_ap_metrics
from s2anet.evaluation.matching import match_detections
from s2anet.structures.records import GroundTruth
from tests.support.readers_detections import build_quad_detections
from tests.support.scenes import get_corners

CLASSES = ["plane", "ship"]


def evaluate(*args, **kwargs):
    """Match detections with these arguments, and return the AP metrics."""
    return compute_ap_metrics(match_detections(*args, **kwargs))


def make_strips(spans):
    """Return a rectangle 2 pixels high for each (left, right) in `spans`."""
    return np.array([get_corners(((a + b) / 2, 1, b - a, 2, 0)) for a, b in spans]).reshape(
        -1, 4, 2
    )


def make_random_dataset(seed, scene_count=3, object_count=12):
    """Return crowded scenes with all error kinds, tied scores, and non-convex polygons."""
    rng = np.random.default_rng(seed)
    labels, detections = {}, {}
    for scene in (f"P{index}" for index in range(scene_count)):
        boxes = rng.uniform((20, 20, 10, 8, 0), (160, 160, 50, 20, 3), (object_count, 5))
        polygons = np.array([get_corners(box) for box in boxes])
        polygons[0, 0] = 0.4 * polygons[0, 0] + 0.6 * polygons[0, 2]
        names = rng.choice(CLASSES, object_count)
        labels[scene] = GroundTruth(polygons, names, rng.choice([0, 0, 0, 0, 1, 2], object_count))

        source = rng.integers(object_count, size=3 * object_count)
        noise = rng.choice([0.3, 1, 4, 30], (len(source), 1, 1))
        pred_polygons = polygons[source] + noise * rng.normal(size=(len(source), 4, 2))
        confused = rng.random(len(source)) < 0.3
        pred_names = np.where(confused, rng.choice(CLASSES, len(source)), names[source])
        detections[scene] = build_quad_detections(
            pred_polygons, pred_names, rng.random(len(source)).round(1)
        )
    return labels, detections
