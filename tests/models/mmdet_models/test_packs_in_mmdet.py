"""Tests of the packs inside mmdet's backbones, necks and heads."""

import pytest
import torch
from torch.testing import assert_close

import s2anet.registry  # noqa: F401  (lets mmdet import)

# isort: split
from mmcv.cnn import ConvModule
from mmdet.registry import MODELS

from s2anet.layers.packs import BaseConvPack

pytestmark = pytest.mark.parametrize(
    "pack", ["AlignConvPack", "DeformConv2dPack", "ModulatedDeformConv2dPack"]
)

R50 = dict(type="ResNet", depth=50, base_channels=4, zero_init_residual=False)
R50["stage_with_dcn"] = (False, True, True, True)
HEAD = dict(num_classes=2, in_channels=8, feat_channels=32, stacked_convs=2)
IMAGE_SHAPE, LEVEL_SHAPES = (2, 3, 40, 56), [(2, 8, 5, 6), (2, 8, 3, 3), *[(2, 8, 1, 2)] * 3]
# An mmdet module's config, the field that takes the pack, the pack count, and the input shape.
MODULE_CASES = {
    "r50": (R50, "dcn", 13, IMAGE_SHAPE),
    "dilated r50": (
        R50 | dict(strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)),
        "dcn",
        13,
        IMAGE_SHAPE,
    ),
    "resnext": (R50 | dict(type="ResNeXt", groups=2, base_width=2), "dcn", 13, IMAGE_SHAPE),
    "r18": (R50 | dict(depth=18), "conv_cfg", 16, IMAGE_SHAPE),
    "fpn": (
        dict(type="FPN", in_channels=[8, 8], out_channels=8, num_outs=3, add_extra_convs=True),
        *("conv_cfg", 3, LEVEL_SHAPES[:2]),
    ),
    "retina": (dict(type="RetinaHead", **HEAD), "conv_cfg", 4, LEVEL_SHAPES),
    "fcos": (dict(type="FCOSHead", **HEAD), "conv_cfg", 4, LEVEL_SHAPES),
}


def build_module(cfg):
    torch.manual_seed(1)
    module = MODELS.build(cfg | {"_scope_": "mmdet"})
    module.init_weights()
    module.double().eval()
    return module


@pytest.mark.parametrize("case", MODULE_CASES)
def test_module_with_packs_after_init_weights_equals_plain_module(case, pack):
    cfg, field, count, shape = MODULE_CASES[case]
    plain, packed = build_module(cfg), build_module(cfg | {field: dict(type=f"s2anet.{pack}")})
    assert sum(isinstance(m, BaseConvPack) and not m.is_plain for m in packed.modules()) == count
    x = (
        torch.randn(shape).double()
        if shape is IMAGE_SHAPE
        else [torch.randn(s).double() for s in shape]
    )
    with torch.no_grad():
        assert_close(packed(x), plain(x), rtol=1e-10, atol=1e-12)


def test_backbone_with_packs_loads_plain_pretrained_weights(pack, tmp_path):
    plain = build_module(R50)
    for parameter in plain.parameters():
        parameter.data *= 0.5
    torch.save(plain.float().state_dict(), tmp_path / "plain.pth")
    pretrained = dict(type="Pretrained", checkpoint=str(tmp_path / "plain.pth"))
    packed = build_module(R50 | dict(dcn=dict(type=f"s2anet.{pack}"), init_cfg=pretrained))
    x = torch.randn(IMAGE_SHAPE).double()
    assert_close(packed(x), plain.double()(x), rtol=1e-10, atol=1e-12)


def test_pack_with_folded_norm_gives_same_output(pack):
    layers = dict(conv_cfg=dict(type=f"s2anet.{pack}"), norm_cfg=dict(type="BN"))
    block, x = ConvModule(4, 6, 3, **layers).eval(), torch.randn(2, 4, 6, 6)
    for parameter in block.parameters():
        parameter.data.normal_(std=0.3)
    expected = block(x)
    block.turn_on_efficient_conv_bn_eval()
    assert_close(block(x), expected)
