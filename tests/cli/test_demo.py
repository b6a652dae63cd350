"""Tests of `s2anet demo`."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("no_curve_plots")


def test_demo_detects_held_out_objects(s2anet, monkeypatch):
    monkeypatch.setattr("s2anet.cli.demo.SCENE_COUNTS", {"train": 64, "val": 6})
    status, output = s2anet("demo", "--out", "demo")
    assert status == 0 and "synthetic" in output
    assert json.loads(Path("demo/metrics.json").read_text())["mAP"] >= 0.7
    for path in ("data/train/labelTxt", "detections/Task1_ship.txt", "pictures/val_000.png"):
        assert Path("demo", path).exists()
