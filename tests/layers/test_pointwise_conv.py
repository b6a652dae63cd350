"""The 1x1 convolution for CPU inference."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from s2anet.layers.cpu.pointwise_conv import PointwiseConv2d
from s2anet.models.cpu_optimization import optimize_for_cpu


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("bias", [True, False])
def test_pointwise_conv_replaces_only_wide_layers_with_equal_output(memory_format, bias):
    ineligible = (
        nn.Conv2d(80, 64, 1, stride=2),
        nn.Conv2d(64, 64, 1, padding=1),
        nn.Conv2d(64, 5, 1),
    )
    model = nn.Sequential(nn.Conv2d(64, 80, 1, bias=bias), *ineligible).to(
        memory_format=memory_format
    )
    x = torch.randn(2, 64, 9, 7).contiguous(memory_format=memory_format)
    expected = model(x)
    optimize_for_cpu(model, "inference")
    assert [type(layer) for layer in model] == [PointwiseConv2d, *[nn.Conv2d] * 3]
    with torch.no_grad():
        assert_close(model(x), expected)
