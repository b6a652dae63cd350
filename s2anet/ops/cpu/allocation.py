"""Allocates large feature maps on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

CACHE_LINE_BYTES = 64


def allocate_feature_map(*shape: int, zeros: bool = False) -> Tensor:
    """Allocate a float32 tensor of `shape`, uninitialized unless `zeros` is set.

    NumPy requests huge pages from Linux, so first access is much faster than with torch's memory.
    """
    byte_count = math.prod(shape) * 4
    buffer = (np.zeros if zeros else np.empty)(byte_count + CACHE_LINE_BYTES, np.uint8)
    # Without this alignment, every AVX-512 vector would span two cache lines.
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return torch.from_numpy(buffer[start : start + byte_count].view(np.float32).reshape(shape))


def allocate_channels_last_like(like: Tensor) -> Tensor:
    """Allocate an uninitialized channels-last tensor with the (N, C, H, W) shape of `like`."""
    return allocate_feature_map(*like.movedim(1, -1).shape).movedim(-1, 1)
