"""Tests of the examples in docs/extending.md, and of backbones from other packages."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS

import s2anet
from s2anet.cli import main
from s2anet.engine import load_config
from s2anet.errors import UserError
from tests.compatibility.shapes import write_split
from tests.support.paths import REPOSITORY_ROOT, TINY_CONFIG

pytestmark = pytest.mark.usefixtures("no_curve_plots")

SINGLE_LEVEL_CONFIG = Path(__file__).with_name("single_level_config.py")
BACKBONE_SOURCE = """
from mmengine.model import BaseModule
from mmrotate.registry import MODELS
from torch import nn

@MODELS.register_module()
class CustomBackbone(BaseModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 16, 2, 2)

    def forward(self, x):
        return (x := self.first(x), self.second(x.relu()))
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_split(tmp_path / "DOTA/train", [(96, 96)] * 8, seed=0)
    write_split(tmp_path / "DOTA/val", [(96, 96)], seed=1)
    Path("scene.png").write_bytes((tmp_path / "DOTA/val/images/val0.png").read_bytes())
    return tmp_path / "DOTA"


def run_in_subprocess(*arguments):
    return subprocess.run(
        [sys.executable, "-I", "-m", "s2anet", *arguments], capture_output=True, text=True
    )


def test_extending_guide_examples_run(data):
    pytest.importorskip("onnxruntime")
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S):
        tiny_code = code.replace("s2anet::s2anet_r18_fpn_tiny", str(SINGLE_LEVEL_CONFIG))
        Path(name).write_text(tiny_code + "train_cfg = dict(max_epochs=1)\n" * (tiny_code != code))
    commands = re.findall(r"^s2anet (.*my_config.*)$", page, re.M)
    assert [main(command.split()) for command in commands] == [0] * 4

    checkpoint = "work_dirs/my_config/last.pth"
    assert "bbox_head.gate.weight" in torch.load(checkpoint)["state_dict"]
    native, exported = (
        detector.predict("scene.png", score_thr=0.001)
        for detector in (s2anet.Detector(checkpoint, "my_config.py"), s2anet.Detector("model.onnx"))
    )
    assert len(native) > 0
    np.testing.assert_allclose(exported.corners[:5], native.corners[:5], atol=0.05)
    result = run_in_subprocess("predict", checkpoint, "scene.png", "--out=a.csv")
    assert result.returncode == 1 and re.search("uses GatedHead.*--config", result.stderr)


def test_backbone_in_mmrotate_registry_trains_and_loads(data, tmp_path):
    (directory := tmp_path / "configs").mkdir()
    (directory / "custom_backbone.py").write_text(BACKBONE_SOURCE)
    (config := directory / "config.py").write_text(
        f"_base_ = {str(TINY_CONFIG)!r}\ncustom_imports = dict(imports=['custom_backbone'])\n"
        "model = dict(backbone=dict(_delete_=True, type='CustomBackbone'))\n"
    )
    run = s2anet.train(config, data=data, epochs=1)
    assert type(s2anet.Detector(run.checkpoint, config).model.backbone).__name__ == "CustomBackbone"


def test_custom_imports_missing_module_is_named(data):
    Path("a.py").write_text(
        f"_base_ = {str(TINY_CONFIG)!r}\ncustom_imports = dict(imports=['absent'])\n"
    )
    with pytest.raises(UserError, match="custom_imports: cannot import absent"):
        load_config("a.py")


@pytest.mark.parametrize(
    "name",
    [
        "mobilenetv3_small_050",
        "convnext_atto",
        "swin_tiny_patch4_window7_224",
        "vit_tiny_patch16_224",
    ],
)
def test_timm_backbone_loads_without_config_or_download(data, name, monkeypatch):
    timm = pytest.importorskip("timm")
    options = {"timm_backbone": name, "model.backbone.pretrained": False}
    run = s2anet.train(TINY_CONFIG, data=data, epochs=1, batch_size=8, options=options)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", pytest.fail)
    detector = s2anet.Detector(run.checkpoint)
    sizes = [x.shape[2:] for x in detector.model.backbone(torch.zeros(1, 3, 96, 160))]
    assert sizes == [(24, 40), (12, 20)]
    assert len(detector.predict("scene.png", score_thr=0)) > 0


@pytest.mark.parametrize("name", ["resnet_18", "hf-hub:timm/resnet18.a1_in1k"])
def test_timm_backbone_invalid_name_or_missing_package_is_rejected(name):
    with pytest.raises(UserError, match=r"timm has no|pip install 's2anet\[timm\]'"):
        load_config(TINY_CONFIG, {"timm_backbone": name})


def test_medium_config_normalizes_backbone_outputs():
    pytest.importorskip("timm")
    backbone = MODELS.build(load_config("s2anet_medium").model.backbone)
    for level in backbone(torch.randn(1, 3, 64, 96)):
        variance, mean = torch.var_mean(level, dim=1, correction=0)
        assert mean.abs().max() < 1e-4 and (variance - 1).abs().max() < 0.01
