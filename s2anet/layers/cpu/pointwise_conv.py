"""A 1x1 convolution for CPU inference."""

import torch
from torch import Tensor, nn

from s2anet.ops.cpu import winograd

MIN_CHANNELS = 64  # narrower layers are no faster in oneDNN


class PointwiseConv2d(nn.Conv2d):
    """A 1x1 convolution that calls oneDNN directly when no gradient is required.

    On one thread torch selects MKL's matrix product, which is much slower on AMD processors.
    """

    def forward(self, x: Tensor) -> Tensor:
        can_use_onednn = winograd.is_cpu_inference(x) and torch.backends.mkldnn.enabled
        if can_use_onednn and x.ndim == 4 and x.numel():
            return torch.mkldnn_convolution(x, self.weight, self.bias, (0, 0), (1, 1), (1, 1), 1)
        return super().forward(x)


def is_wide_pointwise_conv(module: nn.Module) -> bool:
    """Return whether `module` is a convolution that `PointwiseConv2d` accelerates."""
    if type(module) is not nn.Conv2d or min(module.weight.shape[:2]) < MIN_CHANNELS:
        return False
    geometry = module.kernel_size, module.stride, module.padding, module.groups
    return geometry == ((1, 1), (1, 1), (0, 0), 1)
