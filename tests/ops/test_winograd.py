"""The Winograd convolution and its gradients, compared with conv2d."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from s2anet.ops.cpu.winograd import (
    WinogradConvolution,
    to_block_mask,
    transform_filters,
    winograd_conv2d,
)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 9), (1, 70, 8, 4), (3, 130, 37, 22)])
@pytest.mark.parametrize("relu", [False, True])
def test_winograd_conv_equals_conv2d(shape, relu):
    x, weight, bias = torch.randn(shape), torch.randn(67, shape[1], 3, 3), torch.randn(67)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    actual = winograd_conv2d(x, transform_filters(weight), bias, relu)
    error = actual - (expected.relu() if relu else expected)
    assert error.abs().max() < 3e-5 * expected.std()


@pytest.mark.parametrize("fraction", [0, 0.03, 1])
def test_winograd_conv_with_cell_mask_zeroes_other_blocks(fraction):
    x, weight = torch.randn(2, 5, 14, 19), torch.randn(4, 5, 3, 3)
    cell_mask = torch.rand(2, 14, 19) < fraction
    is_computed = (
        to_block_mask(cell_mask).repeat_interleave(4, 1).repeat_interleave(4, 2)[:, None, :14, :19]
    )
    assert not (cell_mask[:, None] & ~is_computed).any()
    actual = winograd_conv2d(x, transform_filters(weight), None, cell_mask=cell_mask)
    assert_close(actual, F.conv2d(x, weight, padding=1) * is_computed, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 9), (3, 70, 37, 22)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_winograd_conv_gradients_equal_conv2d(shape, memory_format):
    x, weight = (
        torch.randn(s).to(memory_format=memory_format) for s in (shape, (67, shape[1], 3, 3))
    )
    inputs = [value.requires_grad_() for value in (x, weight, torch.randn(67))]
    inputs_float64 = [value.detach().double().requires_grad_() for value in inputs]
    grad = torch.randn(shape[0], 67, *shape[2:])
    WinogradConvolution.apply(*inputs).mul_(2).backward(grad)
    F.conv2d(*inputs_float64, padding=1).mul_(2).backward(grad.double())
    for actual, expected in zip(inputs, inputs_float64, strict=True):
        assert (actual.grad - expected.grad).abs().max() < 3e-5 * expected.grad.abs().max()
