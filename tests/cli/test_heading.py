"""Tests that every command preserves the headings that one small model has learned."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import s2anet
from s2anet.cli import main
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.errors import UserError
from tests.support.arrows import write_split

pytestmark = pytest.mark.usefixtures("no_curve_plots")

CONFIG = Path(__file__).with_name("single_level_config.py")
ONE_FROZEN_EPOCH = {"epochs": 1, "options": {"optim_wrapper.optimizer.lr": 0.0}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("arrows")
    tta_scales = 1, 0.8, 1, 1.25
    write_split(root / "train", [(96, 96)] * 64, seed=0, zooms=tta_scales)
    write_split(root / "val", [(240, 192)] * 3, seed=1)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("heading")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("s2anet.engine.hooks.history.plot_curves", lambda *arguments: None)
        patch.setenv("S2ANET_CACHE", str(directory / "cache"))
        return s2anet.train(CONFIG, data=data, work_dir=directory, heading=True)


def assert_learned(metrics):
    assert set(metrics["heading"]) == {"plane", "ship"}
    for row in metrics["heading"].values():
        assert row["matched"] >= 15 and row["right"] > 0.85, metrics["heading"]


def test_train_reports_accurate_headings(run):
    assert_learned(run.metrics)


@pytest.mark.parametrize("kwargs", [{}, {"tta": True}, {"sparse": True}, {"config": CONFIG}])
def test_evaluate_reports_headings_without_flag(run, data, tmp_path, kwargs):
    assert_learned(s2anet.evaluate(run.checkpoint, data=data, work_dir=tmp_path, **kwargs))
    assert "within 30°" in (tmp_path / "report.html").read_text()


def test_detector_headings_match_labeled_fronts(run, data):
    detections = s2anet.Detector(run.checkpoint).predict(
        data / "val/images/val0.png", score_thr=0.3
    )
    labels = read_labels(data / "val/labelTxt/val0.txt")
    distances = np.linalg.norm(detections.boxes[:, None, :2] - labels.polygons.mean(axis=1), axis=2)
    fronts = labels.polygons[distances.argmin(axis=1), :2].mean(axis=1)
    has_front = detections.names != "tennis-court"
    assert (np.isnan(detections.headings) != has_front).all()
    errors = np.linalg.norm(detections.corners[:, :2].mean(axis=1) - fronts, axis=1)
    assert (errors[has_front] < 8).mean() > 0.85


def test_crops_with_heading_face_up(run, data):
    detections = s2anet.Detector(run.checkpoint).predict(
        data / "val/images/val0.png", score_thr=0.3
    )
    crops = detections[~np.isnan(detections.headings)].crops()
    is_red_on_top = [c[: len(c) // 2, :, 1].mean() < c[len(c) // 2 :, :, 1].mean() for c in crops]
    assert np.mean(is_red_on_top) > 0.85


def test_detector_empty_image_has_heading_columns(run):
    detections = s2anet.Detector(run.checkpoint).predict(np.zeros((200, 200), np.uint8), nodata=0)
    assert detections.headings.shape == detections.heading_scores.shape == (0,)


def test_predict_outputs_preserve_headings(run, data, tmp_path):
    output_flags = [f"--out={tmp_path / name}" for name in ("pred", "pred.csv", "pred.json")]
    assert main(["predict", str(run.checkpoint), str(data / "val/images"), *output_flags]) == 0
    eval_command = ["eval", f"--labels={data}", f"--detections={tmp_path / 'pred'}"]
    assert main([*eval_command, "--heading", "plane", "SHIP", f"--json={tmp_path / 'm.json'}"]) == 0
    assert_learned(json.loads((tmp_path / "m.json").read_text()))
    images = json.loads((tmp_path / "pred.json").read_text())["images"]
    headings = [row["heading"] for image in images for row in image["detections"]]
    with (tmp_path / "pred.csv").open() as file:
        cells = [row["heading"] for row in csv.DictReader(file)]
    assert [float(cell) if cell else None for cell in cells] == headings


def test_predict_map_layer_has_compass_bearings(run, data, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pixels = cv2.imread(str(data / "val/images/val0.png"))[..., ::-1].transpose(2, 0, 1)
    # On the zone's central meridian, with the top of the image to the east.
    georeference = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(0, -1, 500_000, -1, 0, 5_000_000),
    }
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 240, 192, 3, dtype="uint8", **georeference
    ) as file:
        file.write(pixels)
    layer = tmp_path / "a.geojson"
    assert main(["predict", str(run.checkpoint), str(tmp_path / "a.tif"), f"--out={layer}"]) == 0
    features = json.loads(layer.read_text())["features"]
    with_heading = [f for f in features if f["properties"]["heading"] is not None]
    assert with_heading
    for feature in with_heading:
        properties, ring = feature["properties"], np.array(feature["geometry"]["coordinates"][0])
        bearing = np.radians(properties["heading_deg"])
        assert -np.cos(bearing - properties["heading"]) == pytest.approx(1, abs=1e-4)
        east, north = (ring[:2].mean(axis=0) - ring[:4].mean(axis=0)) * (np.sqrt(0.5), 1)
        assert np.cos(np.arctan2(east, north) - bearing) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("flags", [[], ["--nms"]])
def test_export_preserves_headings(run, data, tmp_path, flags):
    pytest.importorskip("onnxruntime")
    assert main(["export", str(run.checkpoint), str(tmp_path / "m.onnx"), *flags]) == 0
    actual, expected = (
        s2anet.Detector(model, sparse=False).predict(data / "val/images/val0.png", score_thr=0.3)
        for model in (tmp_path / "m.onnx", run.checkpoint)
    )
    np.testing.assert_allclose(actual.corners, expected.corners, atol=0.02)
    np.testing.assert_allclose(actual.heading_scores, expected.heading_scores, atol=1e-3)


def test_finetune_toggles_heading_and_keeps_box_weights(run, data, tmp_path):
    def finetune(checkpoint, name, heading):
        paths = {"data": data, "work_dir": tmp_path / name}
        return s2anet.train(
            CONFIG, finetune=checkpoint, heading=heading, **paths, **ONE_FROZEN_EPOCH
        )

    def load_box_weights(checkpoint):
        return torch.load(checkpoint)["state_dict"]["bbox_head.odm.regress.output.weight"]

    assert_learned(finetune(run.checkpoint, "unchanged", None).metrics)
    disabled = finetune(run.checkpoint, "disabled", False)
    assert "heading" not in disabled.metrics
    detections = s2anet.Detector(disabled.checkpoint).predict(data / "val/images/val0.png")
    assert detections.headings is None
    enabled = finetune(disabled.checkpoint, "enabled", ["Ship"])
    assert list(enabled.metrics["heading"]) == ["ship"]
    assert torch.equal(
        load_box_weights(enabled.checkpoint)[:5], load_box_weights(run.checkpoint)[:5]
    )
    with pytest.raises(UserError, match="cannot gain a heading on resuming"):
        s2anet.train(CONFIG, data=data, work_dir=disabled.work_dir, resume=True, heading=True)


def test_heading_unknown_class_suggests_closest(data, tmp_path):
    with pytest.raises(UserError, match=r"--heading: 'shp' .* Did you mean 'ship'"):
        s2anet.train(CONFIG, data=data, work_dir=tmp_path, heading=["shp"])
