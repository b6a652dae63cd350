"""Tests of AlignConv, DeformConv2d and ORConv2d."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from s2anet import AlignConv, DeformConv2d, ORConv2d
from s2anet.layers import rotation_invariant_pool
from s2anet.ops import align_conv2d
from tests.support.oracles import make_random_boxes


def test_align_conv_equals_operator_with_relu():
    layer, x, boxes = AlignConv(4, 6), torch.randn(1, 4, 5, 5), make_random_boxes(25, 40)
    boxes = boxes.view(1, 5, 5, 5)
    assert_close(layer(x, boxes, 8), align_conv2d(x, boxes, layer.weight, 8).clamp(min=0))
    with pytest.raises(ValueError, match=r"\(N, 4, H, W\)"):
        layer(torch.randn(1, 8, 5, 5), boxes, 8)


@pytest.mark.parametrize("size, groups", [(1, 1), (5, 2), (7, 4)])
def test_align_conv_on_kernel_footprint_equals_plain_conv(size, groups):
    layer, x = AlignConv(4, 8, size, groups), torch.randn(2, 4, 6, 5)
    centers = torch.cartesian_prod(torch.arange(6.0), torch.arange(5.0)).flip(1).view(6, 5, 2) * 8
    boxes = torch.cat([centers - 4 * size, centers + 4 * size], dim=-1).repeat(2, 1, 1, 1)
    plain = nn.functional.conv2d(x, layer.weight, padding=size // 2, groups=groups)
    assert_close(layer(x, boxes, 8), plain.relu())


@pytest.mark.parametrize("box_dim", [4, 5])
def test_align_conv_box_gradients_pass_gradcheck(box_dim):
    layer, x = AlignConv(2, 2).double(), torch.randn(1, 2, 3, 3).double()
    boxes = (torch.rand(1, 3, 3, box_dim).double() * 16).requires_grad_()
    assert torch.autograd.gradcheck(lambda boxes: layer(x, boxes, 8), boxes)


def test_align_conv_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"\(1, 5, 6, 5\) or \(1, 5, 6, 4\), got \(1, 30, 4\)"):
        AlignConv(4, 6)(torch.randn(1, 4, 5, 6), torch.zeros(1, 30, 4), 8)
    with pytest.raises(ValueError, match="groups=4 must divide"):
        AlignConv(4, 6, groups=4)


def test_deform_conv_zero_offsets_equal_plain_conv():
    options = dict(kernel_size=(3, 2), stride=2, padding=(1, 0), dilation=(1, 2), groups=2)
    plain, layer = nn.Conv2d(4, 6, **options), DeformConv2d(4, 6, **options)
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(2, 4, 9, 8)
    assert_close(layer(x, torch.zeros(2, 12, 5, 3)), plain(x))


def test_or_conv_filters_rotate_clockwise_by_45_degrees():
    layer = ORConv2d(1, 16)
    layer.weight.data = torch.arange(18.0).view(2, 1, 3, 3)
    filters = layer.rotated_filters()[:, 0]
    assert filters[1].flatten().tolist() == [3, 0, 1, 6, 4, 2, 7, 8, 5]
    for rotation in range(8):
        assert_close(filters[(rotation + 2) % 8], filters[rotation].rot90(-1))
        assert_close(filters[8 + rotation], filters[rotation] + 9)


def test_rotation_invariant_pool_commutes_with_image_rotation():
    layer, x = ORConv2d(3, 16), torch.randn(2, 3, 7, 7)
    assert_close(
        rotation_invariant_pool(layer(x.rot90(1, (2, 3)))),
        rotation_invariant_pool(layer(x)).rot90(1, (2, 3)),
    )


def test_or_conv_channels_last_input_passes_gradcheck():
    layer = ORConv2d(2, 8).double()
    x = torch.randn(1, 2, 4, 4).double().contiguous(memory_format=torch.channels_last)
    assert torch.autograd.gradcheck(
        lambda weight: torch.func.functional_call(layer, {"weight": weight}, x), layer.weight
    )


def test_layers_import_loads_no_openmmlab_package():
    code = """
import sys, s2anet
assert "torch" not in sys.modules
s2anet.AlignConv
print([name for name in ("mmcv", "mmdet", "mmengine") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
