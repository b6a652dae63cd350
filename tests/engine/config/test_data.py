"""Tests of the classes, tiling and pixel scaling that a config derives from its data."""

import cv2
import numpy as np
import pytest
from mmengine.config import Config
from mmengine.registry import DefaultScope

from s2anet.engine.config.data import adapt_config_to_data, inject_shared_fields
from s2anet.errors import UserError
from s2anet.registry import DATASETS
from tests.support.label_files import write_file
from tests.support.rasters import write_tiff
from tests.support.scenes import (
    compute_pixel_iou,
    format_label_line,
    render_boxes,
    write_scene,
    write_scenes,
)

pytestmark = pytest.mark.usefixtures("fast_runs")

BOX = (40, 30, 30, 12, 0.4)
PIPELINE = [dict(type="s2anet.LoadImage"), dict(type="s2anet.LoadBoxes")]


def build_dataset(root, checkpoint_classes=(), role="train", **fields):
    cfg = Config(
        dict(data_root=str(root), model=dict(bbox_head={}), splits=dict(holdout=0)) | fields
    )
    index = adapt_config_to_data(cfg, checkpoint_classes)
    section = dict(type="s2anet.SceneDataset", role=role, pipeline=PIPELINE)
    with DefaultScope.overwrite_default_scope("mmdet"):
        return cfg, index, DATASETS.build(inject_shared_fields(section, cfg, index))


@pytest.fixture
def two_class_root(tmp_path):
    write_scene(tmp_path, "a", objects=[(BOX, "Ship"), (BOX, "plane"), (BOX, "ship")])
    write_scene(tmp_path, "b", objects=[(BOX, "plane")])
    return tmp_path


def test_classes_differing_in_case_are_merged(two_class_root):
    cfg, _, data = build_dataset(two_class_root)
    assert cfg.classes == ("plane", "ship") and data.get_cat_ids(0) == [1, 0, 1]
    assert build_dataset(two_class_root, ["SHIP", "Plane"])[2].get_cat_ids(0) == [0, 1, 0]
    assert build_dataset(two_class_root, classes=["ship", "Ship", "plane"])[2].get_cat_ids(0) == [
        1,
        2,
        0,
    ]


def test_unknown_class_error_lists_classes_and_suggests_closest(two_class_root):
    with pytest.raises(
        UserError, match=r"'plane'.*: ship, planes\. Did you mean 'planes'.*--classes"
    ):
        build_dataset(two_class_root, ["ship", "planes"])
    with pytest.raises(UserError, match=r"'shp' is not among the data's.*Did you mean 'ship'"):
        build_dataset(two_class_root, classes=["shp"], select_classes=True)
    with pytest.raises(UserError, match="'plane' is not among the checkpoint's"):
        build_dataset(two_class_root, ["ship"], classes=["plane"], select_classes=True)


def test_select_classes_drops_and_counts_other_objects(two_class_root):
    cfg, _, data = build_dataset(two_class_root, classes=["ship"], select_classes=True)
    assert cfg.model.bbox_head.num_classes == 1 and data.get_cat_ids(0) == [0, 0]
    assert "4 objects read, 2 kept, 2 dropped (class not selected: 2)" in data.summary


def test_select_classes_with_checkpoint_keeps_its_classes(two_class_root):
    checkpoint_classes = ("harbor", "ship")
    cfg, _, data = build_dataset(
        two_class_root, checkpoint_classes, "test", classes=["ship"], select_classes=True
    )
    assert cfg.classes == checkpoint_classes and data.get_cat_ids(0) == []
    assert [scene.class_names for scene in data.metainfo["scenes"]] == [{"ship"}, set()]
    stored = dict(
        classes=cfg.classes, select_classes=cfg.select_classes
    )  # as in the work directory
    assert build_dataset(two_class_root, **stored)[2].get_cat_ids(0) == [1, 1]


@pytest.mark.parametrize("role", ["val", "test"])
def test_split_without_objects_is_rejected(tmp_path, role):
    write_scenes(tmp_path / "train", 2)
    write_scene(tmp_path / role, "a")
    with pytest.raises(UserError, match=f"{role} contain no objects"):
        build_dataset(tmp_path, role=role)
    assert build_dataset(tmp_path, classes="ship", select_classes=True)[1].get_scenes("test")


def test_tiling_with_many_large_objects_raises_max_whole(tmp_path):
    tiling = dict(size=64, overlap=32)
    write_scene(tmp_path, "a", (150, 100), [((75, 50, 120, 20, 0.3), "ship")])
    cfg, index, data = build_dataset(tmp_path, tiling=tiling)
    assert cfg.tiling.max_whole == 150 and "too large" in index.notes[0]
    assert "1 object read, 1 kept" in data.summary
    write_scene(tmp_path, "b", (150, 100), [(BOX, "ship")] * 3)
    cfg, _, data = build_dataset(tmp_path, tiling=tiling)
    assert cfg.tiling == tiling and "3 kept, 1 dropped (no tile shows enough: 1)" in data.summary


def write_high_depth_scene(root, name, convert, size=(96, 64), **profile):
    (root / "images").mkdir(parents=True, exist_ok=True)
    write_file(root / f"labelTxt/{name}.txt", format_label_line(BOX))
    pixels = convert(render_boxes(size, [BOX]).astype(float))
    if profile.pop("png", False):
        cv2.imwrite(str(root / f"images/{name}.png"), pixels)
    else:
        write_tiff(root / f"images/{name}.tif", pixels, **profile)


@pytest.mark.parametrize("tiling", [None, dict(size=80, overlap=16)])
@pytest.mark.parametrize(
    ("convert", "profile", "pixel_range"),
    [
        (lambda x: np.uint16(x * 8), dict(png=True), (480, 2040)),
        (lambda x: np.uint16(x[..., 0] * 8), {}, (480, 2040)),
        (lambda x: np.float32(np.dstack([x, x]) / 1000 - 1), {}, (-0.94, -0.745)),
    ],
)
def test_high_bit_depth_images_are_scaled_to_full_range(
    tmp_path, convert, profile, pixel_range, tiling
):
    write_high_depth_scene(tmp_path, "a", convert, **profile)
    cfg, index, data = build_dataset(tmp_path, tiling=tiling)
    assert (
        cfg.pixels.range == pixel_range
        and f"range {pixel_range[0]} {pixel_range[1]}" in index.notes[0]
    )
    item = data[0]
    assert (item["img"].min(), item["img"].max()) == (0, 255)
    assert compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > 0.9


def test_pixel_range_uses_training_data_without_nodata(tmp_path):
    def add_nodata_border(x):
        return np.int16(np.where(np.arange(96)[:, None] < 10, -9999, x))

    write_high_depth_scene(tmp_path / "train", "a", add_nodata_border, nodata=-9999)
    write_high_depth_scene(tmp_path / "test", "b", lambda x: np.int16(x // 2))
    cfg, _, data = build_dataset(tmp_path, role="test")
    assert cfg.pixels.range == data.metainfo["pixels"].range == (60, 255)
    stored = build_dataset(tmp_path / "test", ["ship"], "test", pixels=cfg.pixels)[2]
    assert data[0]["img"].max() == stored[0]["img"].max() == round((127 - 60) / 195 * 255)


def test_band_selection_change_rebuilds_tiles(tmp_path):
    write_high_depth_scene(
        tmp_path, "a", lambda x: np.uint16(np.dstack([x[..., 0] // k for k in (1, 2, 3, 4)]))
    )
    for bands, bgr in (((1, 2, 3), [85, 127, 255]), ((4, 1, 1), [255, 255, 63])):
        pixels = dict(bands=bands, range=(0, 255))
        image = build_dataset(tmp_path, pixels=pixels, tiling=dict(size=80, overlap=16))[2][0][
            "img"
        ]
        assert image[30, 40].tolist() == bgr


def test_split_with_other_bit_depth_is_rejected(tmp_path):
    write_high_depth_scene(tmp_path / "train", "a", lambda x: np.uint16(x * 8))
    write_scenes(tmp_path / "val", 1)
    with pytest.raises(UserError, match=r"val0\.png is 8-bit"):
        build_dataset(tmp_path, role="val")
    with pytest.raises(UserError, match=r"a\.tif has more than 8 bits"):
        build_dataset(tmp_path, role="test", splits=dict(train="val", test="train"))


def test_mixed_bit_depths_are_rejected(tmp_path):
    write_scenes(tmp_path, 1)
    assert "pixels" not in build_dataset(tmp_path)[0]
    with pytest.raises(UserError, match=r"is 8-bit.*pixels\.range=\[0,255\]"):
        build_dataset(tmp_path, pixels=dict(range=(100, 3000)))
    write_high_depth_scene(tmp_path, "deep", np.uint16)
    with pytest.raises(UserError, match=r"deep\.tif has more than 8 bits"):
        build_dataset(tmp_path)
