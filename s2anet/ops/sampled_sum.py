"""The operator behind RoI pooling: weighted sums of any number of bilinear samples.

features  (N, H, W, C)
points    (S, 2): x, y in cells, sorted by image
weights   (S,), which receive no gradient
targets   (S,): the row of the result that each point is added to
counts    the number of points in each image
result    (rows, C), in the dtype of the points, which is float32 or float64
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from s2anet.ops.backend import get_backend
from s2anet.ops.operators import define_operator, raise_no_second_derivative
from s2anet.ops.reference.sampling import SamplePoints
from s2anet.ops.sampled_conv import iterate_sample_chunks


def _iterate_image_chunks(
    features: Tensor, points: Tensor, weights: Tensor, counts: Sequence[int]
) -> Iterator[tuple[slice, slice, SamplePoints, Tensor]]:
    """Yield each chunk's image slice, point slice, samples and (points, 1, C) column buffer."""
    for index, (first, end) in enumerate(pairwise([0, *accumulate(counts)])):
        image = slice(index, index + 1)
        image_points, mask = (x[None, first:end, None, None] for x in (points, weights))
        for rows, samples, columns in iterate_sample_chunks(features[image], image_points, mask):
            yield image, slice(first + rows.start, first + rows.stop), samples, columns


def _forward(
    features: Tensor,
    points: Tensor,
    weights: Tensor,
    targets: Tensor,
    counts: Sequence[int],
    rows: int,
) -> Tensor:
    backend = get_backend(features.device)
    features = features.to(points.dtype).contiguous()
    result = points.new_zeros(rows, features.shape[3])
    for image, chunk, samples, columns in _iterate_image_chunks(features, points, weights, counts):
        backend.gather(features[image], samples, columns)
        result.index_add_(0, targets[chunk], columns[:, 0])
    return result


def _backward(
    grad: Tensor,
    features: Tensor,
    points: Tensor,
    weights: Tensor,
    targets: Tensor,
    counts: Sequence[int],
    needs_point_grad: bool,
) -> tuple[Tensor, Tensor]:
    backend = get_backend(features.device)
    grad, features = grad.contiguous(), features.to(points.dtype).contiguous()
    grad_features, grad_points = points.new_zeros(features.shape), points.new_zeros(points.shape)
    for image, chunk, samples, columns in _iterate_image_chunks(features, points, weights, counts):
        torch.index_select(grad, 0, targets[chunk], out=columns[:, 0])
        backend.scatter(grad_features[image], samples, columns)
        if needs_point_grad:
            chunk_grad, _ = backend.gather_backward_points(features[image], samples, columns)
            grad_points[chunk] = chunk_grad.view(-1, 2)
    return grad_features, grad_points


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, (counts, _), needs_point_grad = ctx.saved_tensors, ctx.options, ctx.needs_input_grad[1]
    grad_features, grad_points = sampled_sum_backward(grad, *inputs, counts, needs_point_grad)
    return grad_features.to(inputs[0].dtype), grad_points, None, None, None, None


sampled_sum = define_operator(
    "sampled_sum(Tensor features, Tensor points, Tensor weights, Tensor targets, "
    "SymInt[] counts, SymInt rows) -> Tensor",
    _forward,
    lambda features, points, *args: points.new_empty(args[-1], features.shape[3]),
    _differentiate,
)
sampled_sum_backward = define_operator(
    "sampled_sum_backward(Tensor grad, Tensor features, Tensor points, Tensor weights, "
    "Tensor targets, SymInt[] counts, bool needs_point_grad) -> (Tensor, Tensor)",
    _backward,
    lambda grad, features, points, *_: tuple(points.new_empty(x.shape) for x in (features, points)),
    raise_no_second_derivative,
)
