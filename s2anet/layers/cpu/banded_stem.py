"""ResNet's stem for CPU inference, computed in horizontal bands.

The first convolution's output is the network's largest feature map. Allocating it and reading it
back for pooling would take longer than computing it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.ops.backend import get_backend
from s2anet.ops.cpu import winograd
from s2anet.ops.cpu.allocation import allocate_feature_map

VALUES_PER_THREAD = 2**20  # in one band of the convolution's output


class BandedStem(nn.Conv2d):
    """A convolution fused with ReLU and 3x3 max pooling at stride 2."""

    def forward(self, x: Tensor) -> Tensor:
        if not winograd.is_cpu_inference(x):  # the pooling kernel has the same requirements
            return F.max_pool2d(super().forward(x).relu(), 3, 2, 1)
        padding: Any = self.padding
        height, width = (
            (x.shape[2 + axis] + 2 * padding[axis] - self.kernel_size[axis]) // stride + 1
            for axis, stride in enumerate(self.stride)
        )
        kernels: Any = get_backend(x.device)
        channels, band_values = self.out_channels, VALUES_PER_THREAD * torch.get_num_threads()
        output = allocate_feature_map(len(x), (height + 1) // 2, (width + 1) // 2, channels)
        band_height = 2 * max(1, band_values // (2 * width * channels))
        for image, pooled in zip(x.split(1), output, strict=True):
            previous_row = None
            for top in range(0, height, band_height):
                bottom = top + band_height
                band = self._convolve_rows(image, top, min(bottom, height))[0]
                band = band.movedim(0, -1).contiguous()
                kernels.relu_max_pool(band, previous_row, pooled[top // 2 : bottom // 2])
                previous_row = band[-1]
        return output.movedim(-1, 1)

    def _convolve_rows(self, x: Tensor, top: int, bottom: int) -> Tensor:
        """Compute rows `top:bottom` of the convolution's output."""
        padding: Any = self.padding
        start = top * self.stride[0] - padding[0]
        end = (bottom - 1) * self.stride[0] - padding[0] + self.kernel_size[0]
        band = x[:, :, max(start, 0) : end]
        if start < 0 or end > x.shape[2]:
            band = F.pad(band, (0, 0, max(-start, 0), max(end - x.shape[2], 0)))
        return F.conv2d(band, self.weight, self.bias, self.stride, (0, padding[1]))
