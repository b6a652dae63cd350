"""Random benchmark inputs that resemble a DOTA tile or scene."""

import math

import torch
from torch import Tensor


def make_anchors(size: int = 1024, strides: tuple[int, ...] = (8, 16, 32, 64, 128)) -> Tensor:
    """Return the square anchors of a tile of `size` pixels at `strides`: 21,824 by default."""
    levels = []
    for stride in strides:
        centers = torch.arange(size // stride) * stride + (stride - 1) / 2
        y, x = torch.cartesian_prod(centers, centers).T
        side = torch.full_like(x, 4 * stride)
        levels.append(torch.stack([x, y, side, side, torch.zeros_like(x)], dim=1))
    return torch.cat(levels)


def make_objects(count: int, extent: float = 1024) -> Tensor:
    """Return `count` boxes, 10 to 80 pixels long, at any angle in a square of `extent` pixels."""
    x, y, length, aspect, theta = torch.rand(5, count)
    w = 10 * 8**length
    return torch.stack([x * extent, y * extent, w, w / (1 + 3 * aspect), theta * math.pi], dim=1)


def make_refined_anchors(batch: int, cells: int, stride: int = 8) -> Tensor:
    """Return (batch, cells, cells, 5) boxes near the centers of cells of `stride` pixels."""
    boxes = make_objects(batch * cells * cells).view(batch, cells, cells, 5)
    centers = make_anchors(cells * stride, (stride,))[:, :2].view(cells, cells, 2)
    boxes[..., :2] = centers + stride * torch.randn(batch, cells, cells, 2)
    return boxes


def make_detections(count: int, large_count: int = 0) -> tuple[Tensor, Tensor]:
    """Return `count` boxes, ten per object, and their scores. The scene grows with `count`.

    `large_count` of the boxes are up to the size of the scene.
    """
    extent = 100 * math.sqrt(count / 10)
    boxes = make_objects(count // 10, extent).repeat(10, 1)
    boxes[:, :2] += 0.15 * boxes[:, 3:4] * torch.randn(count, 2)
    boxes[:, 2:4] *= (0.1 * torch.randn(count, 2)).exp()
    boxes[:, 4] += 0.1 * torch.randn(count)
    boxes[:large_count, 2:4] = extent * torch.rand(large_count, 2)
    return boxes[torch.randperm(count)], torch.rand(count)
