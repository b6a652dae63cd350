"""Copies feature maps between the NCHW and NHWC memory layouts."""

from typing import Any

import cv2
import torch
from torch import Tensor

from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.ops.cpu.winograd import has_cpu_kernels


def to_nhwc(input: Tensor) -> Tensor:
    """Return the (N, C, H, W) `input` as a contiguous (N, H, W, C) tensor."""
    features = input.permute(0, 2, 3, 1)
    if _can_use_opencv(input) and not features.is_contiguous():
        return _BatchedTranspose.apply(input.flatten(2)).view(features.shape)
    if input.is_cpu and not features.is_contiguous():
        # Gathering each row's channels first keeps the transpose in the cache, and is 3x faster.
        features = features.mT.contiguous().mT
    return features.contiguous()


def to_nchw(features: Tensor) -> Tensor:
    """Return the (N, H, W, C) `features` as a contiguous (N, C, H, W) tensor."""
    output = features.permute(0, 3, 1, 2)
    if _can_use_opencv(features) and not output.is_contiguous():
        return _BatchedTranspose.apply(features.flatten(1, 2)).view(output.shape)
    return output.contiguous()


def _can_use_opencv(x: Tensor) -> bool:
    return has_cpu_kernels(x) and type(x) is Tensor and x.is_contiguous()


class _BatchedTranspose(torch.autograd.Function):
    """A batched matrix transpose. OpenCV's is cache-blocked, and much faster than torch's."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        result = allocate_feature_map(*matrices.mT.shape)
        for matrix, target in zip(matrices.detach().numpy(), result.numpy(), strict=True):
            cv2.transpose(matrix, target)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _BatchedTranspose.apply(grad) if _can_use_opencv(grad) else grad.mT
