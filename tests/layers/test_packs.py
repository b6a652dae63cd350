"""Tests of the convolutions that predict their own sampling points."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from s2anet.layers import AlignConvPack, DeformConv2dPack, ModulatedDeformConv2dPack
from s2anet.ops import align_conv2d, deform_conv2d

PACKS = [AlignConvPack, DeformConv2dPack, ModulatedDeformConv2dPack]
GEOMETRIES = [
    dict(kernel_size=3, padding=1),
    dict(kernel_size=3, stride=2, padding=2, dilation=2, groups=2),
    dict(kernel_size=(5, 3), stride=(1, 2), dilation=(1, 3)),
]


def randomize_parameters(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.1)
    return layer


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("pack", PACKS)
def test_pack_with_plain_weights_equals_plain_conv(pack, geometry):
    plain = nn.Conv2d(4, 6, **geometry)
    layer = randomize_parameters(pack(4, 6, **geometry, bias=True))
    for parameter in plain.parameters():
        parameter.data.random_(-4, 5)  # sums of integers do not depend on the order
    layer.load_state_dict(plain.state_dict())
    x = torch.randint(-4, 5, (2, 4, 9, 8)).float()
    assert torch.equal(layer(x), plain(x))


@pytest.mark.parametrize("pack", PACKS)
def test_pack_first_step_reaches_every_offset_output(pack):
    layer = pack(4, 6, 3, padding=1)
    layer(torch.randn(2, 4, 6, 5)).square().sum().backward()
    assert all(p.grad.view(len(p), -1).any(dim=1).all() for p in layer.parameters())


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("pack", PACKS)
def test_pack_1x1_or_7x7_kernel_stays_plain(pack, size):
    layer, x = pack(3, 4, size, bias=False), torch.randn(1, 3, 8, 8)
    assert list(layer.state_dict()) == ["weight"]
    assert torch.equal(layer(x), F.conv2d(x, layer.weight))


@pytest.mark.parametrize("groups", [1, 2])
def test_align_conv_pack_equals_align_conv_on_predicted_boxes(groups):
    layer = randomize_parameters(
        AlignConvPack(4, 6, padding=2, dilation=2, deform_groups=groups)
    ).double()
    x = torch.randn(2, 4, 6, 5).double()
    deltas = F.conv2d(x, layer.box_weight, layer.box_bias, 1, 2, 2)
    dx, dy, dw, dh, theta = deltas.view(2, groups, 5, 6, 5).unbind(2)
    cx, cy = torch.arange(5) + 2 * dx, torch.arange(6)[:, None] + 2 * dy
    boxes = torch.stack([cx, cy, 6 * dw.exp(), 6 * dh.exp(), theta], dim=-1)
    group_inputs = zip(
        x.chunk(groups, 1), boxes.unbind(1), layer.weight.chunk(groups, 1), strict=True
    )
    assert_close(
        layer(x),
        sum(align_conv2d(*inputs, 1) for inputs in group_inputs) + layer.bias.view(6, 1, 1),
    )


@pytest.mark.parametrize("pack, outputs", [(DeformConv2dPack, 36), (ModulatedDeformConv2dPack, 54)])
def test_deform_pack_with_mmcv_state_dict_computes_mmcv_output(pack, outputs):
    shapes = {"weight": (6, 4, 3, 3), "conv_offset.weight": (outputs, 4, 3, 3)}
    state = {key: torch.randn(shape) / 10 for key, shape in shapes.items()}
    state["conv_offset.bias"] = torch.randn(outputs)
    layer, x = pack(4, 6, 3, padding=1, deform_groups=2, bias=False), torch.randn(2, 4, 6, 5)
    layer.load_state_dict(state)
    predicted = F.conv2d(x, state["conv_offset.weight"], state["conv_offset.bias"], padding=1)
    mask = predicted[:, 36:].sigmoid() if outputs == 54 else None
    expected = deform_conv2d(x, predicted[:, :36], state["weight"], padding=1, mask=mask)
    assert_close(layer(x), expected)


def test_modulated_pack_loading_changes_gain_but_not_buffer_list():
    """A moving average copies the model before weights are loaded, and pairs buffers by index."""
    layer, plain, x = ModulatedDeformConv2dPack(4, 6), nn.Conv2d(4, 6, 3), torch.randn(1, 4, 5, 5)
    average = torch.optim.swa_utils.AveragedModel(layer)
    layer.load_state_dict({k: v for k, v in layer.state_dict().items() if k != "mask_gain"})
    average.update_parameters(layer)
    assert torch.equal(average(x), layer(x))
    layer.load_state_dict(plain.state_dict())
    assert_close(layer(x), plain(x))


@pytest.mark.parametrize("pack", PACKS)
def test_pack_reset_parameters_restores_plain_conv(pack):
    layer, x = pack(4, 6), torch.randn(1, 4, 5, 5)
    layer.load_state_dict(
        {key: torch.rand_like(value) for key, value in layer.state_dict().items()}
    )
    layer.reset_parameters()
    assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias))


@pytest.mark.parametrize("pack", PACKS)
def test_pack_output_is_unchanged_by_reload_copy_and_autocast(pack):
    trained, other, x = randomize_parameters(pack(4, 6)), pack(4, 6), torch.randn(2, 4, 6, 5)
    other.load_state_dict({k: v for k, v in other.state_dict().items() if k != "mask_gain"})
    other.load_state_dict(trained.state_dict())
    assert torch.equal(copy.deepcopy(other)(x), trained(x))
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = trained(x)
    assert_close(autocast_output, trained(x).bfloat16(), atol=0.1, rtol=0.05)


def test_pack_partial_offset_branch_reports_missing_key():
    state = AlignConvPack(4, 6).state_dict()
    del state["box_bias"]
    with pytest.raises(RuntimeError, match=r"Missing.*box_bias"):
        AlignConvPack(4, 6).load_state_dict(state)


@pytest.mark.parametrize("pack", PACKS)
def test_pack_invalid_arguments_raise(pack):
    with pytest.raises(ValueError, match="deform_groups=3 must divide in_channels=4"):
        pack(4, 6, deform_groups=3)
    with pytest.raises(ValueError, match="padding must be a number or a pair, got 'same'"):
        pack(4, 6, padding="same")
    with pytest.raises(ValueError, match=r"shape \(N, 4, H, W\), got \(4, 5, 5\)"):
        pack(4, 6)(torch.zeros(4, 5, 5))
