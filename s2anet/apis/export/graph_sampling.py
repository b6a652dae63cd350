"""`sampled_conv`, the operator behind AlignConv and deformable conv, in standard operators.

Both implementations take the arguments of `s2anet.ops.sampled_conv.sampled_conv`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SampledConv = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def grid_sampled_conv(
    features: Tensor, points: Tensor, mask: Tensor | None, weight: Tensor
) -> Tensor:
    """Compute `sampled_conv` with `grid_sample`: faster in ONNX Runtime, and needs less memory."""
    height, width = features.shape[1:3]
    x, y = points.permute(0, 3, 2, 1, 4).unbind(-1)  # each (N, groups, taps, L)
    grids = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1).unbind(1)
    maps = features.permute(0, 3, 1, 2).chunk(len(grids), dim=1)
    samples = [F.grid_sample(*pair, align_corners=False) for pair in zip(maps, grids, strict=True)]
    if mask is not None:
        samples = [sample * mask[..., k].mT[:, None] for k, sample in enumerate(samples)]
    # As the channels of a 1x1 convolution, the samples need no transposition.
    columns = torch.cat(samples, dim=1).flatten(1, 2)[:, :, None]
    filters = weight.flatten(0, 1).unflatten(1, (points.shape[2], -1)).mT.flatten(1)
    output = F.conv2d(columns, filters[..., None, None], groups=len(weight))
    return output.permute(0, 2, 3, 1)[:, 0]


def gathered_conv(features: Tensor, points: Tensor, mask: Tensor | None, weight: Tensor) -> Tensor:
    """Compute `sampled_conv` with gathers, for OpenVINO.

    OpenVINO's GridSample does not support INT8, and needs two transpositions.
    """
    batch_size, height, width, _ = features.shape
    groups = points.shape[3]
    # Points that are outside the feature map, or NaN, read this border of zeros.
    table = F.pad(features, (0, 0, 1, 2, 1, 2)).unflatten(3, (groups, -1)).flatten(0, 3)
    (column, dx), (row, dy) = map(_split_coordinate, points.unbind(-1), (width, height))
    image_index = torch.arange(batch_size, dtype=torch.int32)[:, None, None, None]
    top_left = ((image_index * (height + 3) + row) * (width + 3) + column) * groups
    top_left = top_left + torch.arange(groups, dtype=torch.int32) if groups > 1 else top_left
    top, bottom = (
        _lerp(F.embedding(left, table), F.embedding(left + groups, table), dx)
        for left in (top_left, top_left + (width + 3) * groups)
    )
    samples = _lerp(top, bottom, dy)
    samples = samples if mask is None else samples * mask[..., None]
    chunks = samples.flatten(3).chunk(len(weight), dim=3)
    outputs = [F.linear(x.flatten(2), w) for x, w in zip(chunks, weight, strict=True)]
    return torch.cat(outputs, dim=2)


def _split_coordinate(coordinate: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the index of `coordinate` in the padded feature map, and its fractional part."""
    coordinate = torch.where((coordinate > -1) & (coordinate < size), coordinate, -1)
    floor = coordinate.floor()
    return (floor + 1).int(), (coordinate - floor)[..., None]


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return start + (end - start) * weight
