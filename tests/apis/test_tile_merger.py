"""Tests of merging detections across tile boundaries."""

import cv2
import numpy as np
import pytest

from s2anet.apis.detector import Detector
from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.sliding_window import SlidingWindow
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.images.rasters import ArrayRaster
from s2anet.structures.boxes import polygons_to_boxes
from tests.support.fake_backend import FakeBackend, compute_iou, draw_boxes

SIZE = (416, 320)  # tiles of 128 that start at every 96th pixel


def predict(boxes, backend=None, size=SIZE, **options):
    backend = backend or FakeBackend()
    scene = TiledImage.from_raster(
        ArrayRaster(draw_boxes(size, boxes)), backend.card, PredictionOptions(**options)
    )
    return SlidingWindow(backend).run(scene)


def assert_one_complete_box_each(boxes, min_iou=0.85, **options):
    detections = predict(boxes, **options)
    assert len(detections) == len(boxes), (boxes, detections.boxes)
    for box in boxes:
        best_iou = max(compute_iou(box, other) for other in detections.boxes)
        assert best_iou > min_iou, (box, detections.boxes)


@pytest.mark.parametrize(
    ("length", "overlap"),
    [(20, 0), (100, 0), (20, 32), (34, 32), (70, 32), (100, 32), (150, 32), (270, 32), (150, 64)],
)
def test_merger_object_across_tile_edges_is_detected_once(length, overlap):
    for theta in 0, 0.3, np.pi / 4, np.pi / 2, 2:
        for shift in range(0, 100, 9):
            box = (160 + shift, 150 + shift / 4, length, 14, theta)
            assert_one_complete_box_each([box], overlap=overlap)


def test_merger_zero_overlap_merges_fragments():
    for theta in 0, 0.3, np.pi / 4, 2:
        detections = predict([(205, 161, 270, 14, theta)], overlap=0)
        assert detections.boxes[:, [2, 4]].tolist() == [pytest.approx([270, theta], rel=0.02)]


@pytest.mark.parametrize("length", [24, 70, 150])
@pytest.mark.parametrize("theta", [0, 0.5, np.pi / 2])
def test_merger_touching_objects_are_both_kept(length, theta):
    along, across = np.array([[np.cos(theta), np.sin(theta)], [-np.sin(theta), np.cos(theta)]])
    for shift in range(0, 100, 13):
        center = np.array([160 + shift, 155 + shift / 10])
        for offset in 14 * across, length * along:
            pair = [(*(center + sign * offset / 2), length, 14, theta) for sign in (-1, 1)]
            assert_one_complete_box_each(pair)


def test_merger_object_on_four_tiles_is_detected_once():
    for side in 20, 50, 90:
        for x, y in np.ndindex(5, 5):
            assert_one_complete_box_each([(92 + 10 * x, 92 + 10 * y, side, 0.8 * side, 0.2)])


def test_merger_object_at_image_border_is_kept():
    detections = predict([(0, 110, 40, 20, 0), (416, 320, 60, 40, 0)])
    assert sorted(detections.boxes[:, :2].tolist()) == [[10, 110], [401, 310]]


def test_reinference_runs_only_for_uncontained_objects():
    for length, tile_count in (12, 12), (70, 13):
        backend = FakeBackend()
        assert_one_complete_box_each([(112, 50, length, 10, 0)], backend=backend)
        assert len(backend.batches) == tile_count


def test_merger_misclassified_fragment_is_dropped():
    class MisclassifyingBackend(FakeBackend):
        def _detect(self, gray, score_thr):
            boxes, scores, _ = super()._detect(gray, score_thr)
            return boxes, scores, (boxes[:, 2] < 59).astype(int)

    for x in range(60, 170, 7):
        assert predict([(x, 50, 60, 10, 0)], MisclassifyingBackend()).labels.tolist() == [0]


@pytest.mark.parametrize("error", [-3, 3])
def test_merger_localization_error_keeps_one_box_per_object(error):
    class OffsetBackend(FakeBackend):
        def _detect(self, gray, score_thr):
            boxes, scores, labels = super()._detect(gray, score_thr)
            boxes[:, 0] += error * np.sign(boxes[:, 0] - 64)
            return boxes, scores, labels

    for length in 20, 28, 60:
        for x in range(70, 150, 2):
            assert_one_complete_box_each(
                [(x, 50, length, 10, 0)], 0.7, backend=OffsetBackend(), size=(320, 99)
            )


@pytest.mark.parametrize(
    ("true_positive", "false_positive"),
    [
        ((125, 64, 122, 20, 0, 0.4), (85, 64, 50, 20, 0, 0.1)),  # truncated in every tile
        (
            (112, 64, 70, 20, 0, 0.4),
            (100, 64, 38, 20, 0, 0.45),
        ),  # a fragment that ends before the edge
    ],
)
def test_merger_truncated_box_outranks_false_positive(true_positive, false_positive):
    class ScriptedBackend(FakeBackend):
        def _detect(self, gray, score_thr):
            left = [0, 96, 61][len(self.batches) - 1]  # two tiles, and a re-inference
            fragment = (125, 64, 58, 20, 0, 0.2)
            rows = {0: [false_positive], 96: [fragment], 61: [true_positive]}[left]
            boxes, scores = np.array(rows)[:, :5] - [left, 0, 0, 0, 0], np.array(rows)[:, 5]
            return boxes, scores, np.zeros(1, int)

    assert predict([], ScriptedBackend(), size=(224, 128)).scores.tolist() == [0.4]


def test_reinference_window_limit_keeps_remaining_fragments():
    class RandomBackend(FakeBackend):
        def _detect(self, gray, score_thr):
            centers = np.random.default_rng(len(self.batches)).uniform(0, 128, (200, 2))
            return np.c_[centers, [[110, 1, 0]] * 200], np.full(200, 0.5), np.zeros(200, int)

    detections = predict([], backend := RandomBackend(), size=(600, 128), overlap=0)
    assert len(backend.batches) == 5 * 3 and len(detections) > 100


def test_merger_real_ship_across_tile_edge_is_detected_once(shared):
    detector = Detector(shared / "reference/ssdd/checkpoint.pth")
    image = cv2.imread(str(shared / "data/ssdd/test/images/000029.png"))
    (ship,) = polygons_to_boxes(read_labels(shared / "data/ssdd/test/labelTxt/000029.txt").polygons)
    assert ship[2] > 2 * 32  # the overlap
    for x in range(110, 250, 22):  # tiles end at 192 and start at 160
        shift = np.round([x, 96] - ship[:2])
        scene = cv2.warpAffine(image, np.c_[np.eye(2), shift], (352, 192))
        (box,) = detector.predict(scene, tile=192, overlap=32, score_thr=0.3).boxes
        assert compute_iou(box, np.r_[ship[:2] + shift, ship[2:]]) > 0.5
