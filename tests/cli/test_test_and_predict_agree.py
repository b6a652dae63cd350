"""Tests that `test` and `predict` give a real network the same inputs, and agree on its outputs."""

from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import torch
from mmdet.models import SingleStageDetector
from mmengine.config import Config

from s2anet.engine.checkpoints.cards import build_model_card
from s2anet.evaluation.results.dota_results import find_results, read_results
from tests.support.oracles import compute_exact_iou
from tests.support.rasters import UTM, write_tiff
from tests.support.scenes import write_scene

RESIZE_PIPELINE = [
    {"type": "s2anet.LoadImage"},
    {"type": "Resize", "scale": (100, 64), "keep_ratio": True},
    {"type": "PackDetInputs"},
]
STRETCH_PIPELINE = [RESIZE_PIPELINE[0], {"type": "Resize", "scale": (96, 64)}, RESIZE_PIPELINE[2]]
RESIZE_SETTINGS = {
    "tiling": {"size": 64, "overlap": 16, "max_whole": 200},
    "test_dataloader.dataset.pipeline": RESIZE_PIPELINE,
}
# The checkpoint's settings, the image's size, and the flags of both commands.
CASES = {
    "one tile with a high NMS threshold": ({"model.test_cfg.nms_iou_thr": 0.6}, (200, 150), []),
    "a narrow scene": ({"tiling.pad_value": [9, 99, 199]}, (300, 70), []),
    "a larger tile": ({}, (600, 384), ["--tile", 384]),
    "a tile under max_whole": ({"tiling.max_whole": 400}, (300, 256), ["--tile", 256]),
    "no tiling": ({"tiling": None}, (1100, 64), []),
    "no native scale": ({"tiling.scales": [0.5]}, (300, 200), []),
    "a resized image": (RESIZE_SETTINGS, (150, 120), []),
    "a scene that is too large to resize": (RESIZE_SETTINGS, (260, 64), []),
    "tiles that are resized": (
        {"test_dataloader.dataset.pipeline": RESIZE_PIPELINE},
        (420, 256),
        [],
    ),
    "a stretched image": (
        {"tiling": None, "test_dataloader.dataset.pipeline": STRETCH_PIPELINE},
        (150, 133),
        [],
    ),
    "over twice the resize on one side": (RESIZE_SETTINGS, (190, 190), []),
}


@pytest.fixture
def compare(s2anet, checkpoint, monkeypatch):
    inputs, extract = [], SingleStageDetector.extract_feat

    def record_inputs(model, batch):
        inputs.extend(batch.cpu())
        return extract(model, batch)

    monkeypatch.setattr(SingleStageDetector, "extract_feat", record_inputs)

    def run(settings, flags):
        content = torch.load(checkpoint)
        cfg = Config.fromstring(content["meta"]["cfg"], ".py")
        cfg.merge_from_dict(settings)
        content["meta"]["cfg"] = cfg.pretty_text
        classes = content["meta"]["dataset_meta"]["classes"]
        content["meta"]["s2anet"]["card"] = build_model_card(cfg, classes).to_dict()
        torch.save(content, "model.pth")
        assert s2anet("test", "model.pth", "--data", "data", "--work-dir", "t", *flags)[0] == 0
        tile_count = len(inputs)
        assert s2anet("predict", "model.pth", "data/images", "--out=p", "--dense", *flags)[0] == 0
        # predict may add re-inference tiles.
        torch.testing.assert_close(inputs[tile_count : 2 * tile_count], inputs[:tile_count])
        if tile_count == 1:
            evaluated, predicted = read_scores("t/detections"), read_scores("p")
            assert len(evaluated) > 3 and predicted == pytest.approx(evaluated, rel=1e-3)
        return inputs[:tile_count]

    return run


def read_scores(directory):
    lines = [line for file in Path(directory).iterdir() for line in file.read_text().splitlines()]
    return sorted(float(line.split()[1]) for line in lines)


@pytest.mark.parametrize(("settings", "size", "flags"), CASES.values(), ids=CASES)
def test_commands_agree_for_tiling_settings(compare, settings, size, flags):
    write_scene(Path("data"), "scene", size, [((40, 30, 40, 14, 0.3), "ship")])
    assert compare(settings, flags)


def test_commands_agree_on_geotiff_mask(compare):
    write_scene(Path("data"), "scene", (96, 64), [((40, 30, 40, 14, 0.3), "ship")])
    (png_path,) = Path("data/images").iterdir()
    path = write_tiff(png_path.with_suffix(".tif"), cv2.imread(png_path), photometric="RGB", **UTM)
    png_path.unlink()
    with rasterio.open(path, "r+") as file:
        file.write_mask(np.tile(np.arange(96) < 50, (64, 1)))
    (inputs,) = compare({}, [])
    assert inputs[0, :, 50:].unique().numel() == 1 < inputs[0, :, :50].unique().numel()


@pytest.mark.parametrize(("file_nodata", "nodata_column"), [(50, 0), (None, 1)])
@pytest.mark.parametrize("width", [96, 300])
def test_commands_prefer_file_nodata_to_checkpoint(compare, file_nodata, nodata_column, width):
    write_scene(Path("data"), "scene", (width, 64), [((40, 30, 40, 14, 0.3), "ship")])
    (png_path,) = Path("data/images").iterdir()
    pixels = cv2.imread(png_path)
    pixels[:, 0], pixels[:, 1], pixels[:, 2] = 50, 70, 0
    write_tiff(png_path.with_suffix(".tif"), pixels, photometric="RGB", nodata=file_nodata, **UTM)
    png_path.unlink()
    first, second, black = compare({"pixels.nodata": 70}, [])[0][0, 0, :3].tolist()
    assert [first == black, second == black] == [nodata_column == 0, nodata_column == 1]


@pytest.mark.parametrize("merge_iou_thr", [0.2, 0.5])
def test_commands_merge_tiles_with_same_threshold(compare, merge_iou_thr):
    write_scene(Path("data"), "scene", (420, 256), [((40, 30, 40, 14, 0.3), "ship")])
    high_nms_settings = {"model.test_cfg.nms_iou_thr": 0.9, "model.test_cfg.max_per_img": 60}
    assert len(compare(high_nms_settings | {"test_evaluator.merge_iou_thr": merge_iou_thr}, [])) > 1
    for directory in ("t/detections", "p"):
        detections = read_results(find_results(Path(directory)))["scene"]
        pairs = combinations(zip(detections.boxes, detections.labels, strict=True), 2)
        max_iou = max(
            compute_exact_iou(a, b) for (a, first), (b, second) in pairs if first == second
        )
        assert merge_iou_thr - 0.2 < max_iou < merge_iou_thr + 0.01
