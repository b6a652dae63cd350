"""`DOTAMetric` on the detections of a perfect tile detector."""

import json
import zipfile

import cv2
import numpy as np
import pytest
import torch

from s2anet.datasets import SceneDataset
from s2anet.engine import DOTAMetric
from tests.support import oracles
from tests.support.scenes import get_corners, write_scene

pytestmark = pytest.mark.usefixtures("fast_runs")

BOXES = [(90, 50, 16, 8, 0.3), (150, 30, 30, 10, 1.0)]  # two tiles fully contain the first


def evaluate_boxes(root, scene_boxes, score=lambda tile: 0.9, pixels=None, **options):
    tiling = dict(size=100, overlap=20, scales=[1, 0.5])
    data = SceneDataset("test", root, tiling=tiling, classes=["plane", "ship"], pixels=pixels)
    metric = DOTAMetric(**options)
    metric.dataset_meta = data.metainfo
    for index, (_, tile) in enumerate(data.metainfo["tiles"]):
        x, y, width, height, scale = tile.window
        frame = oracles.box_to_shapely((width / 2, height / 2, width, height, 0))
        boxes = np.multiply(scene_boxes, [*[scale] * 4, 1]) - (x, y, 0, 0, 0)
        boxes = boxes[[frame.contains(oracles.box_to_shapely(box)) for box in boxes]]
        instances = dict(
            bboxes=torch.tensor(boxes * [*[tile.zoom] * 4, 1]).float(),
            scores=torch.full((len(boxes),), score(tile)),
            labels=torch.ones(len(boxes), dtype=torch.int64),
        )
        metric.process(None, [dict(img_id=index, pred_instances=instances)])
    return metric.evaluate(len(data))


def test_metric_merges_tiles_and_scales_into_one_detection_per_object(tmp_path):
    write_scene(tmp_path, "a__b", (180, 100), [(box, "ship") for box in BOXES])
    out = tmp_path / "out"
    result = evaluate_boxes(
        tmp_path, BOXES, lambda tile: tile.window.scale / 2, out_dir=out, show_dir=out
    )
    assert result == {"dota/mAP": 1, "dota/mAP_area": 1, "dota/AP50/ship": 1}
    rows = np.loadtxt(out / "detections/Task1_ship.txt", dtype=str)
    assert rows[:, :2].tolist() == [["a__b", "0.5"]] * 2
    for box, row in zip(BOXES, rows, strict=True):
        assert sorted(np.float64(row[2:])) == pytest.approx(
            sorted(get_corners(box).ravel()), abs=2e-3
        )
    assert json.loads((out / "metrics.json").read_text())["classes"]["ship"]["AP75_voc07"] == 1
    assert (out / "a__b.png").exists() and not (out / "Task1.zip").exists()


def test_metric_counts_object_larger_than_tiles_as_missed(tmp_path):
    objects = [*BOXES, (200, 80, 390, 10, 0)]
    write_scene(tmp_path, "a", (400, 100), [(box, "ship") for box in objects])
    result = evaluate_boxes(tmp_path, objects, out_dir=tmp_path / "out")
    assert (result["dota/mAP"], result["dota/mAP_area"]) == pytest.approx((7 / 11, 2 / 3))
    (error,) = json.loads((tmp_path / "out/metrics.json").read_text())["worst_errors"]
    assert error["kind"] == "missed"
    assert (tmp_path / "out/report.html").read_text().count("data:image/jpeg") == 1


def test_metric_without_out_dir_gives_same_scores_and_writes_nothing(tmp_path, monkeypatch, capsys):
    write_scene(tmp_path / "data", "a", (180, 100), [(box, "ship") for box in BOXES])
    monkeypatch.chdir(tmp_path)
    result = evaluate_boxes(tmp_path / "data", BOXES[:1])
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert "VOC07" not in capsys.readouterr().out
    assert result == evaluate_boxes(tmp_path / "data", BOXES[:1], out_dir="out")


def test_metric_draws_16_bit_scene_with_pixel_scaling(tmp_path):
    write_scene(tmp_path, "a", (180, 100), [(box, "ship") for box in BOXES])
    cv2.imwrite(str(tmp_path / "images/a.png"), np.full((100, 180), 1000, dtype=np.uint16))
    evaluate_boxes(tmp_path, BOXES[:1], pixels=dict(range=(0, 2550)), show_dir=tmp_path / "out")
    assert np.median(cv2.imread(str(tmp_path / "out/a.png"))) == 100


def test_metric_scores_pretiled_images_as_scenes(tmp_path):
    for name, side, shift in (("P__64__60___20", 64, (60, 20)), ("P__128__0___0", 128, (0, 0))):
        box = np.subtract(BOXES[0], (*shift, 0, 0, 0))
        write_scene(tmp_path, name, (side, side), [(box, "ship")], "annfiles")
    out = tmp_path / "out"
    assert (
        evaluate_boxes(tmp_path, BOXES[:1], lambda t: 1 - t.zoom / 2, out_dir=out, show_dir=out)[
            "dota/mAP"
        ]
        == 1
    )
    assert (out / "detections/Task1_ship.txt").read_text().count("P 0.75 ") == 1


def test_metric_on_unlabeled_scenes_writes_flat_zip_with_every_class(tmp_path):
    write_scene(tmp_path, "a", (180, 100), labels=None)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("stale")
    assert evaluate_boxes(tmp_path, BOXES, out_dir=tmp_path / "out") == {}
    assert not (tmp_path / "out/report.html").exists()
    with zipfile.ZipFile(tmp_path / "out/Task1.zip") as archive:
        lines = {name: archive.read(name).count(b"\n") for name in archive.namelist()}
    assert lines == {"Task1_plane.txt": 0, "Task1_ship.txt": 2}
