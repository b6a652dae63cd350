"""Tests of the commands on samples of real datasets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from s2anet.datasets import SceneDataset
from s2anet.datasets.images.io import read_image
from s2anet.engine import load_config
from s2anet.engine.checkpoints.reading import Checkpoint
from tests.support.label_files import write_file
from tests.support.paths import TINY_CONFIG
from tests.support.scenes import format_label_line

pytestmark = pytest.mark.usefixtures("no_curve_plots")


def test_raw_dota_scenes_train_and_test(s2anet, shared):
    for subdirectory, suffix in (("images", "png"), ("labelTxt", "txt")):
        Path("dota", subdirectory).mkdir(parents=True)
        for scene in ("P1888", "P1137", "P0248"):
            shutil.copy(
                shared / f"data/dota/{subdirectory}/{scene}.{suffix}", f"dota/{subdirectory}"
            )
    path_flags = "--data", "dota", "--work-dir", "run"
    tiling = "tiling.size=512", "tiling.overlap=128", "tiling.max_whole=768"
    options = "--cfg-options", "train_cfg.max_epochs=1", *tiling
    status, output = s2anet("train", TINY_CONFIG, *path_flags, *options)
    assert status == 0 and "holding out 1 of 3 scenes" in output
    assert s2anet("test", TINY_CONFIG, "run/epoch_1.pth", *path_flags, *options)[0] == 0
    classes = json.loads(Path("run/metrics.json").read_text())["classes"]
    objects = {name: row["objects"] for name, row in classes.items()}
    assert objects == {"plane": 14, "small-vehicle": 25, "large-vehicle": 54}


def test_ssdd_needs_no_tiles_or_padding(shared, tile_cache):
    tiling = load_config("s2anet_r18_fpn_tiny").tiling
    data = SceneDataset("train", shared / "data/ssdd", dict(holdout=0), tiling=tiling)
    assert data.summary == "train: 928 scenes, 928 tiles; 2,017 objects read, 2,017 kept, 0 dropped"
    assert not list(tile_cache.iterdir())


SAMPLES = {
    "coco": ("coco", 3, 12),
    "dior": ("dior", 1, 1),
    "hrsc": ("hrsc", 1, 1),
    "labelme": ("labelme", 1, 5),
    "rolabelimg": ("rolabelimg", 12, 127),
    "ssdd_xml": ("ssdd", 3, 3),
    "yolo_obb": ("yolo", 8, 133),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_format_sample_is_read(s2anet, shared, name):
    assert s2anet("check", shared / "data/formats" / name, "--json", "report.json")[0] == 0
    report = json.loads(Path("report.json").read_text())
    assert (report["format"], report["images"], report["objects"]) == SAMPLES[name]
    assert len(SceneDataset("train", shared / "data/formats" / name)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_format_sample_trains(s2anet, shared, config, name):
    status, output = s2anet("train", config, "--data", shared / "data/formats" / name)
    assert status == 0 and " read, " in output


@pytest.mark.parametrize("name", ["sample_geotiff", "ms1"])
def test_train_high_bit_depth_image_stores_range(s2anet, shared, config, name):
    write_file(Path("data/a.txt"), format_label_line((100, 100, 40, 20, 0.3)))
    shutil.copy(shared / f"data/geotiff/{name}.tif", "data/a.tif")
    status, output = s2anet("train", config, "--data", "data", "--work-dir", "run")
    scaling = Checkpoint("run/epoch_1.pth").card.pixels
    assert status == 0 and f"Pixels: {scaling}, estimated" in output
    assert 20 < np.median(read_image(Path("data/a.tif"), scaling)) < 235
