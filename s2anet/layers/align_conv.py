"""The alignment convolution (AlignConv) of S2A-Net."""

import torch
from torch import Tensor, nn

from s2anet.ops import align_conv2d
from s2anet.ops.checks import check_groups, check_shape


class AlignConv(nn.Module):
    """The paper's alignment convolution: `align_conv2d` without a bias, followed by ReLU.

    At each position, the kernel's sampling points are spread over that position's box.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Number of sampling points along each side of a box.
        groups: Number of channel groups, as in `nn.Conv2d`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, groups: int = 1
    ) -> None:
        super().__init__()
        check_groups(groups, in_channels, out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.groups = groups
        shape = (out_channels, in_channels // groups, kernel_size, kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, x: Tensor, boxes: Tensor, stride: float) -> Tensor:
        """Convolve `x` on `boxes`, and return the (N, out_channels, H, W) aligned features.

        Args:
            x: Feature map of shape (N, in_channels, H, W).
            boxes: One box per position, in image pixels: (N, H, W, 5) as (cx, cy, w, h, theta), or
                (N, H, W, 4) as (x1, y1, x2, y2).
            stride: Image pixels per cell of `x`.
        """
        check_shape("x", x, ("N", self.in_channels, "H", "W"))
        return align_conv2d(x, boxes, self.weight, stride).relu()

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        return sizes if self.groups == 1 else f"{sizes}, groups={self.groups}"
