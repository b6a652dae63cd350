"""Workaround for a oneDNN buffer overflow that causes crashes and wrong gradients.

oneDNN writes past its workspace in the channels-last weight gradient of a strided 1x1 convolution
with fewer input channels than a vector register holds, such as a narrow ResNet's shortcut:
https://github.com/uxlfoundation/oneDNN/issues/6035
"""

import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.layers.cpu.replacement import FxLeafMixin

MAX_VECTOR_WIDTH = 16  # floats in an AVX-512 register


class SubsampledConv2d(FxLeafMixin, nn.Conv2d):
    """A strided 1x1 convolution that subsamples its input and then convolves at stride 1."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        subsampled = input[..., :: self.stride[0], :: self.stride[1]]
        return F.conv2d(subsampled, weight, bias, groups=self.groups)


def is_narrow_shortcut(module: nn.Module) -> bool:
    """Return whether `module` is a convolution that triggers the overflow."""
    return (
        type(module) is nn.Conv2d
        and module.in_channels < MAX_VECTOR_WIDTH * module.groups
        and module.kernel_size == (1, 1)
        and module.padding in ((0, 0), "valid")
        and module.stride != (1, 1)
    )
