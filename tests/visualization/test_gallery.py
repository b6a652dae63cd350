"""Tests of the error crops in HTML reports."""

import base64

import cv2
import numpy as np
import pytest
import shapely

from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.structures.records import Scene
from s2anet.visualization.gallery import CROP_SIZE, crop_errors
from tests.support.scenes import BACKGROUND, FOREGROUND, get_corners, write_scene


def crop_detection(directory, polygon):
    scene = Scene("a", read_labels(directory / "labelTxt/a.txt"), None, directory / "images/a.png")
    error = {"scene": "a", "detection": {"polygon": np.ravel(polygon).tolist()}}
    (crop,), notes = crop_errors([error], [scene])
    assert not notes
    return crop, cv2.imdecode(np.frombuffer(base64.b64decode(crop.jpeg), np.uint8), 0)


@pytest.mark.parametrize(
    "box",
    [(60, 50, 20, 8, 0.4), (12, 8, 20, 8, 0.2), (150, 60, 280, 40, 0.1)],
    ids=["upscaled", "at the corner", "downscaled"],
)
def test_crop_outlines_align_with_pixels(tmp_path, box):
    write_scene(tmp_path, "a", (300, 120), [(box, "ship")])
    crop, pixels = crop_detection(tmp_path, get_corners(box))
    ys, xs = np.mgrid[:CROP_SIZE, :CROP_SIZE] + 0.5
    foreground = pixels > (BACKGROUND + FOREGROUND) / 2
    assert [role for role, _ in crop.outlines] == ["neighbor", "detection"]
    for _, outline in crop.outlines:
        inside = shapely.contains_xy(shapely.Polygon(np.reshape(outline, (4, 2))), xs, ys)
        assert (inside & foreground).sum() / (inside | foreground).sum() > 0.95


@pytest.mark.parametrize("shift", [-500, 500, 1e30])
def test_crop_outside_image_is_black(tmp_path, shift):
    write_scene(tmp_path, "a")
    assert not crop_detection(tmp_path, get_corners((9, 9, 20, 8, 0)) + shift)[1].any()


def test_crop_of_16_bit_image_is_stretched(tmp_path):
    box = 48, 32, 30, 20, 0
    write_scene(tmp_path, "a", objects=[(box, "ship")])
    path = str(tmp_path / "images/a.png")
    cv2.imwrite(path, cv2.imread(path).astype(np.uint16) * 10)
    pixels = crop_detection(tmp_path, get_corners(box))[1]
    assert pixels[20, 20] < 20 and pixels[CROP_SIZE // 2, CROP_SIZE // 2] > 235
