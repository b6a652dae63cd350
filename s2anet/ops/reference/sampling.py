"""The reference implementation of bilinear sampling and its gradients (ops/cpu/sampling.cpp)."""

from typing import NamedTuple

import torch
from torch import Tensor


class SamplePoints(NamedTuple):
    """The sampling points of a chunk of output positions ("rows"), indexed across the batch."""

    points: Tensor  # (rows, taps, groups, 2)
    mask: Tensor | None  # (rows, taps, groups)
    first_row: int
    rows_per_image: int


class Neighbors(NamedTuple):
    """The four cells around each point, in row-major order."""

    indices: Tensor  # (4, samples): rows of the features, viewed as (cells * groups, channels)
    is_outside: Tensor  # (4, samples, 1)
    axis_weights: Tensor  # (2, samples, 2): of the lower and the upper cell, along x and y

    def read_vectors(self, vectors: Tensor, k: int) -> Tensor:
        """Return the rows of `vectors` for neighbor `k`, with zeros where it is out of bounds."""
        return vectors.index_select(0, self.indices[k]).masked_fill_(self.is_outside[k], 0)

    def compute_weights(self, mask: Tensor | None) -> Tensor:
        """Return the (4, samples, 1) bilinear weights, multiplied by `mask`."""
        weights = (self.axis_weights[:, None, :, 1:] * self.axis_weights[..., :1]).flatten(0, 1)
        return weights if mask is None else weights * mask.reshape(-1, 1)


def _find_neighbors(features: Tensor, samples: SamplePoints) -> Neighbors:
    points, _, first_row, rows_per_image = samples
    _, height, width, _ = features.shape
    rows, _, groups, _ = points.shape
    points = points.nan_to_num(-2).clamp(-2, max(height, width))
    low = points.floor()
    x, y = torch.stack([low, low + 1]).long().unbind(-1)
    column, row = x.clamp(0, width - 1), y.clamp(0, height - 1)
    is_outside = (row != y)[:, None] | (column != x)
    image = torch.arange(first_row, first_row + rows, device=points.device) // rows_per_image
    indices = ((image[:, None, None] * height + row) * width)[:, None] + column
    if groups > 1:
        indices = indices * groups + torch.arange(groups, device=points.device)
    fraction = (points - low).reshape(-1, 2)
    axis_weights = torch.stack([1 - fraction, fraction])
    return Neighbors(indices.reshape(4, -1), is_outside.reshape(4, -1, 1), axis_weights)


def _view_as_vectors(values: Tensor, samples: SamplePoints) -> Tensor:
    return values.view(-1, values.shape[-1] // samples.points.shape[2])


def tap_points(boxes: Tensor, rows: int, columns: int, stride: float) -> Tensor:
    """Return the (..., rows * columns, 2) sampling points in cells of (..., 5) boxes in pixels."""
    cx, cy, w, h, theta = boxes[..., None, None, :].unbind(-1)
    local_x = w * _get_tap_centers(columns, boxes)
    local_y = h * _get_tap_centers(rows, boxes)[:, None]
    cos, sin = theta.cos(), theta.sin()
    x, y = cx + local_x * cos - local_y * sin, cy + local_x * sin + local_y * cos
    return (torch.stack([x, y], dim=-1) / stride).flatten(-3, -2)


def _get_tap_centers(count: int, like: Tensor) -> Tensor:
    """Return the centers of `count` equal intervals of [-1/2, 1/2]."""
    return (torch.arange(count, dtype=like.dtype, device=like.device) - (count - 1) / 2) / count


def gather(features: Tensor, samples: SamplePoints, columns: Tensor) -> None:
    """Sample the (N, H, W, C) `features` at `samples` into the (rows, taps, C) `columns`."""
    sums = torch.zeros_like(_view_as_vectors(columns, samples), dtype=samples.points.dtype)
    if features.numel():
        neighbors, vectors = _find_neighbors(features, samples), _view_as_vectors(features, samples)
        for k, weight in enumerate(neighbors.compute_weights(samples.mask)):
            sums.addcmul_(neighbors.read_vectors(vectors, k), weight)
    _view_as_vectors(columns, samples).copy_(sums)


def scatter(grad_features: Tensor, samples: SamplePoints, grad_columns: Tensor) -> None:
    """Accumulate `grad_columns` into `grad_features`. This is the transpose of `gather`."""
    if not grad_features.numel():
        return
    neighbors = _find_neighbors(grad_features, samples)
    grad_vectors = _view_as_vectors(grad_columns, samples)
    target = _view_as_vectors(grad_features, samples)
    for k, weight in enumerate(neighbors.compute_weights(samples.mask)):
        terms = (grad_vectors * weight).masked_fill_(neighbors.is_outside[k], 0)
        target.index_add_(0, neighbors.indices[k], terms)


def gather_backward_points(
    features: Tensor, samples: SamplePoints, grad_columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gather` with respect to the points and the mask of `samples`."""
    points, mask, *_ = samples
    if not features.numel():
        return torch.zeros_like(points), points.new_zeros(points.shape[:-1])
    neighbors, vectors = _find_neighbors(features, samples), _view_as_vectors(features, samples)
    grad_vectors = _view_as_vectors(grad_columns, samples).to(points.dtype)
    products = (neighbors.read_vectors(vectors, k) * grad_vectors for k in range(4))
    dots = torch.stack([product.sum(dim=1) for product in products]).view(2, 2, -1)
    weights_x, weights_y = neighbors.axis_weights.unbind(-1)
    column_sums, row_sums = (dots * weights_y[:, None]).sum(dim=0), (dots * weights_x).sum(dim=1)
    grad_points = torch.stack([column_sums[1] - column_sums[0], row_sums[1] - row_sums[0]], dim=-1)
    grad_points = grad_points.view(points.shape)
    grad_mask = (row_sums * weights_y).sum(dim=0).view(points.shape[:-1])
    return grad_points if mask is None else grad_points * mask[..., None], grad_mask
