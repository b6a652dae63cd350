"""Tests of the disk and time estimates that `s2anet train` prints."""

import re
from pathlib import Path

import pytest

from tests.support.scenes import write_scene

pytestmark = pytest.mark.usefixtures("no_curve_plots")


@pytest.fixture
def train(s2anet, config):
    ships = [((x, y, 30, 12, 1), "ship") for x in range(50, 600, 100) for y in (90, 210)]
    for split in ("train", "val"):
        write_scene(Path("data", split), "large", (600, 300), ships)
    return lambda *flags: s2anet("train", config, "--data", "data", "--work-dir", "run", *flags)[1]


def test_train_prints_estimates_before_cutting_tiles(train, tile_cache):
    interval_options = "train_cfg.val_interval=99", "default_hooks.checkpoint.interval=99"
    output = train(
        "--epochs", 1, "--batch-size", 1, "--size", 96, "--cfg-options", *interval_options
    )
    estimate = re.search(r"needs (\d+) new tiles: about ([\d.]+) kB", output)
    sizes = [tile.stat().st_size for tile in tile_cache.rglob("*.png")]
    assert estimate.start() < output.index("Cutting") and int(estimate[1]) == len(sizes)
    assert 1000 * float(estimate[2]) == pytest.approx(sum(sizes), rel=0.5)
    steps = re.search(r"Training for (\d+) steps", output)[1]
    assert f"step {steps}/{steps}" in output and output.count(" s a step, training takes") == 1


def test_whole_flag_disables_tiling(train, s2anet, tile_cache):
    assert "train: 1 scene, 1 tile;" in train("--whole", 128)
    status, output = s2anet("test", "run/last.pth", "--data", "data/val")
    assert status == 0 and "1 scene, 1 tile;" in output and "resized to fit 128 x 128" in output
    assert not list(tile_cache.rglob("*.png"))
    status, output = s2anet("predict", "run/last.pth", "data/val/images", "--out", "predicted.json")
    assert status == 0 and "resized to fit 128 x 128" in output
