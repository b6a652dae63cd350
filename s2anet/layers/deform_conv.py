"""Deformable convolution with offsets that the caller supplies."""

import math

import torch
from torch import Tensor, nn

from s2anet.ops import deform_conv2d
from s2anet.ops.checks import check_groups, check_shape
from s2anet.ops.convolution import IntOrPair, to_pair


class DeformConv2d(nn.Module):
    """`deform_conv2d` as a layer, with the arguments and state dict of torchvision's class.

    Call it as `layer(x, offset, mask=None)`, with the shapes that `deform_conv2d` documents.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Kernel size, as an integer or (height, width).
        stride: Stride of the convolution.
        padding: Zero padding on each side of the input.
        dilation: Spacing between the sampling points at zero offset.
        groups: Number of channel groups, as in `nn.Conv2d`.
        bias: Whether to add a learnable bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_groups(groups, in_channels, out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = to_pair(kernel_size)
        self.stride = to_pair(stride)
        self.padding = to_pair(padding)
        self.dilation = to_pair(dilation)
        self.groups = groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())  # nn.Conv2d's default
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        check_shape("x", x, ("N", self.in_channels, "H", "W"))
        return deform_conv2d(
            x, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )
