"""Comparisons with a compiled mmcv. Skipped where it is not installed."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from s2anet import layers
from s2anet.ops.roi_pooling import roi_align
from tests.support.marks import COMPILED_MMCV

if not COMPILED_MMCV:
    pytest.skip("needs a compiled mmcv", allow_module_level=True)

from mmcv import ops

from s2anet.compat import mmcv_ops

IMPORT_SCRIPT = """
import collections.abc, sys
collections.Sequence = collections.abc.Sequence  # mmrotate still uses it
import mmcv.ops, mmdet.models, mmrotate.models, mmrotate.datasets, mmrotate.evaluation
from mmdet.structures.bbox import box_type
from mmengine import registry

def snapshot_registries():
    entries = {("box", name): cls for name, cls in box_type.box_types.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith(("mmcv.ops", "mmcv._ext", "mmrotate")):
            entries |= {(name, k): v for k, v in vars(module).items() if callable(v)}
    for root in vars(registry).values():
        for node in (root, *root.children.values()) if isinstance(root, registry.Registry) else ():
            entries |= {(node.scope, node.name, k): v for k, v in node.module_dict.items()}
    return entries

before = snapshot_registries()
import s2anet.datasets, s2anet.engine, s2anet.models
after = snapshot_registries()
assert [key for key in before if after[key] is not before[key]] == []
assert "s2anet.compat.mmcv_ops" not in sys.modules
assert registry.MODELS.get("DCN") is mmcv.ops.DeformConv2dPack

for name in ("mmrotate::s2anet/s2anet-le135_r50_fpn_1x_dota.py", "s2anet::s2anet_r18_fpn_demo"):
    open("config.py", "w").write(f"_base_ = {name!r}")
    cfg = s2anet.engine.load_config("config.py")
    registry.init_default_scope(cfg.default_scope)
    model = registry.MODELS.build(cfg.model)
    head = getattr(model, "bbox_head_init", None) or model.bbox_head
    assert type(head).__module__.startswith(name.partition("::")[0])
"""


def assert_close_with_gradients(actual, expected, actual_inputs, expected_inputs):
    assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    assert_close(
        torch.autograd.grad(actual, actual_inputs, upstream),
        torch.autograd.grad(expected, expected_inputs, upstream),
    )


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
@pytest.mark.parametrize("stride, dilation, groups, deform_groups", [(1, 1, 1, 1), (2, 2, 2, 4)])
def test_deform_conv_pack_matches_mmcv(name, stride, dilation, groups, deform_groups):
    arguments = 8, 6, 3, stride, dilation, dilation, groups, deform_groups
    layer, reference = (getattr(package, name)(*arguments).double() for package in (layers, ops))
    for parameter in reference.parameters():
        parameter.data.normal_(std=0.2)
    layer.load_state_dict(reference.state_dict())
    x = torch.randn(2, 8, 9, 11, dtype=torch.float64, requires_grad=True)
    assert_close_with_gradients(
        layer(x), reference(x), [x, *layer.parameters()], [x, *reference.parameters()]
    )


def test_modulated_deform_conv_oversized_offsets_match_mmcv():
    shapes = (2, 4, 4, 5), (2, 27, 8, 9), (6, 4, 3, 3)
    inputs = x, maps, weight = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    actual, expected = (
        package.modulated_deform_conv2d(
            x, maps[:, :18], maps[:, 18:].sigmoid(), weight, None, 1, 1, 1, 1, 1
        )
        for package in (mmcv_ops, ops)
    )
    assert_close_with_gradients(actual, expected, inputs, inputs)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_matches_mmcv(mode, ratio, aligned):
    x = torch.randn(3, 4, 13, 17, dtype=torch.float64, requires_grad=True)
    low = torch.rand(200, 2) * 90 - 20
    rois = torch.cat([torch.randint(0, 3, (200, 1)), low, low + torch.rand(200, 2) * 60], dim=1)
    arguments = x, rois.double(), (3, 2), 0.25, ratio, mode, aligned
    assert_close_with_gradients(roi_align(*arguments), ops.roi_align(*arguments), [x], [x])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("integer_coordinates", [False, True])
def test_nms_matches_mmcv(integer_coordinates, threshold, offset):
    low = torch.rand(3000, 2) * 200
    boxes, scores = (
        torch.cat([low, low + 2 + torch.rand(3000, 2) * 40], 1),
        torch.randperm(3000) / 3e3,
    )
    boxes = boxes.round() if integer_coordinates else boxes
    expected = ops.nms(boxes, scores, threshold, offset)[1]
    assert torch.equal(mmcv_ops.nms(boxes, scores, threshold, offset), expected)


@pytest.mark.skipif(find_spec("mmrotate") is None, reason="needs mmrotate")
@pytest.mark.parametrize("preamble", ["", "import s2anet.models"])
def test_import_with_mmrotate_replaces_nothing(preamble, tmp_path):
    command = [sys.executable, "-c", preamble + IMPORT_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
