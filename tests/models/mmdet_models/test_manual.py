"""Runs the snippets of docs/mmdet.md. One that starts with `# NAME.py` is written to that file."""

import json
import re
import runpy
import sys
from pathlib import Path

import cv2
import mmdet
import pytest
import torch
from torch.testing import assert_close

from s2anet.engine import load_config
from tests.compatibility.shapes import CLASS_INTENSITIES, write_split
from tests.models.mmdet_models.training import train_and_test
from tests.support.paths import REPOSITORY_ROOT

PAGE = (REPOSITORY_ROOT / "docs/mmdet.md").read_text()
SNIPPETS = re.findall(r"```python\n(?:# (\w+\.py)\n)?(.*?)```", PAGE, re.DOTALL)
FILES = {name: text for name, text in SNIPPETS if name}
LAYER_SCRIPT, INFERENCE_SCRIPT = (text for name, text in SNIPPETS if not name)


@pytest.fixture(autouse=True)
def snippet_files(coco):
    for name, text in FILES.items():
        Path(name).write_text(text)


def test_manual_layer_snippet_runs():
    exec(LAYER_SCRIPT, {})  # the snippet contains the assertion


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"oriented.py"}))
def test_manual_config_snippet_trains_with_align_conv(name):
    cfg = load_config(name)
    if name == "aligned.py":  # the snippet names the fixture's dataset
        assert Path(cfg.test_evaluator.ann_file).is_file()
    model = train_and_test(cfg)
    assert any("AlignConv" in type(module).__name__ for module in model.modules())


def test_manual_oriented_config_runs_in_mmdet_tools_and_api(monkeypatch):
    write_split(Path("data/DOTA/train"), [(96, 96)] * 120, seed=0)  # enough to learn in one epoch
    write_split(Path("data/DOTA/val"), [(96, 96)], seed=1)
    for path in list(Path("data/DOTA/val").glob("*/val0.*")):
        path.rename(path.with_stem("P0003"))
    with Path("oriented.py").open("a") as config:
        config.write("model = dict(test_cfg=dict(score_thr=0.001, max_per_img=5))\n")
        config.write("param_scheduler = [dict(type='s2anet.ProgressLR')]\n")  # a shorter warmup
    monkeypatch.setenv("LOCAL_RANK", "0")  # the tools would leave it set
    for command in re.findall(r"^python \$TOOLS/(.*)", PAGE, re.MULTILINE):
        monkeypatch.setattr(sys, "argv", command.split())
        tool = Path(mmdet.__path__[0], ".mim/tools", sys.argv[0])
        runpy.run_path(str(tool), run_name="__main__")
    assert 0.3 < json.loads(Path("work_dirs/oriented/metrics.json").read_text())["mAP"] <= 1

    script = {}
    exec(INFERENCE_SCRIPT, script)
    model, detections = script["model"], script["detections"]
    assert detections.bboxes.shape == (5, 5) and set(script["names"]) <= set(CLASS_INTENSITIES)
    trained = torch.load("work_dirs/oriented/epoch_1.pth")["state_dict"]
    assert_close(model.state_dict(), trained)  # with the data's class count, which no config sets
    pixels = cv2.imread("data/DOTA/val/images/P0003.png")
    assert_close(
        script["inference_detector"](model, pixels).pred_instances.bboxes, detections.bboxes
    )
