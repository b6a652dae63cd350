"""The methods of `s2anet.ops.native.Kernels` in plain torch, for any device and no compiler."""

import torch

from s2anet.ops.reference.overlap import overlap_pairs, overlap_pairs_backward
from s2anet.ops.reference.patches import warp_patches
from s2anet.ops.reference.sampling import gather, gather_backward_points, scatter, tap_points
from s2anet.ops.reference.search import find_enclosing_boxes, match, nms, overlap_matrix

__all__ = [
    "find_enclosing_boxes",
    "gather",
    "gather_backward_points",
    "get_storage_dtype",
    "match",
    "nms",
    "overlap_matrix",
    "overlap_pairs",
    "overlap_pairs_backward",
    "scatter",
    "tap_points",
    "warp_patches",
]

name = "PyTorch reference implementation"


def get_storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which features of `dtype` are sampled and multiplied."""
    return dtype
