"""Trains and tests the example configs and mmdet's own configs."""

import subprocess
import sys
from pathlib import Path

import pytest

from s2anet.compat.config_bases import find_config
from s2anet.engine import load_config
from s2anet.layers import AlignConvPack
from s2anet.layers.packs import BaseConvPack
from tests.models.mmdet_models.training import get_small_options, train_and_test

pytestmark = pytest.mark.usefixtures("coco")

EXAMPLES = sorted(path.stem for path in find_config("atss_r18_fpn_ssdd").parent.glob("*.py"))
RETINANET = "retinanet/retinanet_r18_fpn_1x_coco.py"
FCOS = "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"


def load_derived_config(base, text=""):
    Path("derived.py").write_text(f"_base_ = 'mmdet::{base}'\n{text}")
    return load_config("derived.py")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_config_trains_and_tests(name):
    model = train_and_test(load_config(name))
    packs = [m for m in model.modules() if isinstance(m, BaseConvPack) and not m.is_plain]
    assert bool(packs) == ("conv" in name)
    biases = [m.box_bias if isinstance(m, AlignConvPack) else m.conv_offset.bias for m in packs]
    assert all(bias.any() for bias in biases)
    if "dpool" in name:
        levels = model.roi_head.bbox_roi_extractor.roi_layers
        assert sum(bool(level.offset_fc[-1].bias.any()) for level in levels) > 1


@pytest.mark.parametrize(
    "base",
    [
        RETINANET,
        FCOS,
        "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
        "fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
    ],
)
def test_mmdet_config_trains_and_tests(base):
    model = train_and_test(load_derived_config(base))
    assert any(isinstance(module, BaseConvPack) for module in model.modules()) == ("dcn" in base)


@pytest.mark.parametrize("base", [RETINANET, FCOS])
def test_aligned_detector_with_mmdet_head_trains_and_tests(base):
    model = train_and_test(load_derived_config(base, "model = dict(type='s2anet.AlignedDetector')"))
    assert model.alignment.strides == [8, 16, 32, 64, 128]


def test_startup_hook_runs_mmdet_config_without_s2anet_import(startup_hook_env):
    """The hook alone must cover the base config, a spawned worker, RoIAlign and the checkpoint."""
    base = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
    options = get_small_options(load_derived_config(base)) | {"log_level": "INFO"}
    options["env_cfg.mp_cfg.mp_start_method"] = "spawn"
    options["train_dataloader.num_workers"] = 1
    script = f"""
import sys
assert "s2anet" not in sys.modules
from mmengine import Config
from mmengine.runner import Runner
cfg = Config.fromfile("derived.py", format_python_code=False)
for key, value in {options}.items():
    cfg.merge_from_dict({{key: value}})
Runner.from_cfg(cfg).train()
cfg.load_from = "run/epoch_1.pth"
print(Runner.from_cfg(cfg).test())
"""
    process = subprocess.run(
        [sys.executable, "-c", script], env=startup_hook_env, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "coco/bbox_mAP" in process.stdout.splitlines()[-1]
