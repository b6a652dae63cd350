"""A detector that finds large objects in downsampled copies of the image."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.errors import check_choice
from s2anet.models.detectors.rotated_detector import RotatedDetector
from s2anet.registry import MODELS


@MODELS.register_module()
class ImagePyramidDetector(RotatedDetector):
    """A single-stage detector that runs on an image pyramid and merges the results in one NMS.

    Training uses only the full-size image, in which `PatchMosaic` downsamples the large objects.
    They then cost few pixels, and benefit from what the network learns from the many small ones.
    See Singh and Davis, "An Analysis of Scale Invariance in Object Detection".

    Args:
        halvings: Number of times the image is halved, from 0 to 3. Each copy costs a quarter of
            the previous one.
        **detector: Arguments of mmdet's `SingleStageDetector`.
    """

    def __init__(self, halvings: int = 1, **detector: Any) -> None:
        check_choice("model.halvings", halvings, (0, 1, 2, 3))
        super().__init__(**detector)
        self.halvings = halvings
        self.halve = Halving()

    @property
    def downsample_factors(self) -> list[int]:
        return [2**exponent for exponent in range(self.halvings + 1)]

    def _build_pyramid(self, images: Tensor) -> list[Tensor]:
        pyramid = [images]
        for factor in self.downsample_factors[1:]:
            always_even = self.data_preprocessor.pad_size_divisor % factor == 0
            pyramid.append(self.halve(pyramid[-1], always_even))
        return pyramid


class Halving(nn.Module):
    """2x2 average pooling that keeps an odd last row or column."""

    def forward(self, images: Tensor, always_even: bool) -> Tensor:
        """Halve (N, C, H, W) `images`. `always_even` states that H and W are even for any input."""
        if always_even and torch.compiler.is_exporting():  # OpenVINO pads pooling to 16 channels
            weight = torch.eye(images.shape[1])[..., None, None].repeat(1, 1, 2, 2) / 4
            return F.conv2d(images, weight.to(images), stride=2)
        return F.avg_pool2d(images, 2, ceil_mode=True)
