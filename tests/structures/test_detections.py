"""The `Detections` record."""

import json
from dataclasses import replace

import numpy as np
import pytest

from s2anet.evaluation.results.tables import write_json
from s2anet.structures.records import Detections
from tests.support.readers_detections import build_quad_detections

BOXES = np.array([[50, 40, 30, 10, -1.2], [9, 8, 4, 6, 0.5], [70, 70, 20, 10, 3]])
DETECTIONS = Detections(BOXES, np.float32([0.9, 0.5, 0.2]), np.array([1, 0, 1]), ("ship", "plane"))


def test_write_json_boxes_match_detections(tmp_path):
    write_json(tmp_path / "a.json", [DETECTIONS])
    (image,) = json.loads((tmp_path / "a.json").read_text())["images"]
    assert [row["box"] for row in image["detections"]] == BOXES.tolist()


def test_indexing_and_join_preserve_optional_columns():
    detections = replace(DETECTIONS, lon_lat=np.arange(24.0).reshape(3, 4, 2))
    joined = Detections.join([Detections.empty(detections.classes), detections[2], detections[:2]])
    assert joined.names.tolist() == ["plane", "plane", "ship"]
    assert joined.lon_lat[:, 0, 0].tolist() == [16, 0, 8]
    assert Detections.join([DETECTIONS[:0], detections[:0]]).lon_lat.shape == (0, 4, 2)
    with pytest.raises(ValueError, match="different classes or columns"):
        Detections.join([DETECTIONS, detections])


def test_detections_with_quads_preserve_exact_corners():
    quads = np.array([[[0.0, 0], [9, 1], [7, 5], [1, 3]]])
    detections = build_quad_detections(quads, np.array(["ship"]), np.ones(1))
    assert detections.polygons.tolist() == [[0, 0, 9, 1, 7, 5, 1, 3]]
    transformed = detections.translate_boxes(1, 2).scale_boxes(2)
    assert transformed.corners.tolist() == ((quads + np.array([1, 2])) * 2).tolist()
