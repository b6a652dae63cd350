"""RoIAlign and deformable RoI pooling, which is RoIAlign with an offset for each bin."""

from typing import NamedTuple

import torch
from torch import Tensor

from s2anet.ops.checks import check_floats, check_shape, promote_to_float32
from s2anet.ops.convolution import IntOrPair, to_pair
from s2anet.ops.layout import to_nhwc
from s2anet.ops.sampled_sum import sampled_sum


class Bins(NamedTuple):
    """The bins of all RoIs, in row-major order within each RoI. Pairs are (x, y), in cells."""

    image_index: Tensor  # (bins,)
    corner: Tensor  # (bins, 2)
    size: Tensor  # (bins, 2)


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """Split each RoI into bins and pool a grid of bilinear samples in each. Arguments follow mmcv.

    Args:
        input: (N, C, H, W).
        rois: (R, 5) as image index, x1, y1, x2, y2, in image pixels. They receive no gradient.
        output_size: The number of rows and columns of bins.
        spatial_scale: Cells per image pixel.
        sampling_ratio: Samples along each side of a bin; 0 uses that side in cells, rounded up.
        pool_mode: "avg" or "max".
        aligned: Whether integer coordinates are cell corners, as for pixels. Otherwise they are
            cell centers, and an RoI is at least one cell wide and high.

    Returns:
        (R, C, rows, columns).
    """
    if pool_mode not in ("avg", "max"):
        raise ValueError(f"pool_mode must be 'avg' or 'max', got {pool_mode!r}")
    bins = _split_into_bins(input, rois, to_pair(output_size), spatial_scale, aligned)
    return _to_feature_maps(_pool_bins(input, bins, sampling_ratio, pool_mode), rois, output_size)


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Apply `roi_align` with each bin shifted by `gamma` * its offset * the size of its RoI.

    `offset` has shape (R, 2, rows, columns), x before y. The other arguments are as in `roi_align`.
    """
    rows, columns = to_pair(output_size)
    bins = _split_into_bins(input, rois, (rows, columns), spatial_scale, aligned=True)
    if offset is not None:
        check_floats(input=input, offset=offset)
        check_shape("offset", offset, (len(rois), 2, rows, columns))
        offset_scale = gamma * bins.size * bins.size.new_tensor([columns, rows])
        shift = offset_scale * offset.permute(0, 2, 3, 1).flatten(0, 2).to(offset_scale.dtype)
        bins = bins._replace(corner=bins.corner + shift)
    return _to_feature_maps(_pool_bins(input, bins, sampling_ratio, "avg"), rois, output_size)


def _split_into_bins(
    input: Tensor, rois: Tensor, shape: tuple[int, int], scale: float, aligned: bool
) -> Bins:
    check_floats(input=input, rois=rois)
    check_shape("input", input, ("N", "C", "H", "W"))
    check_shape("rois", rois, ("R", 5))
    if min(shape) < 1:
        raise ValueError(f"output_size must be positive, got {shape}")
    rois = rois.detach().to(promote_to_float32(input.dtype))
    rois = rois.where(rois.isfinite().all(dim=1, keepdim=True), -1)  # index -1 pools zeros
    low, high = (rois[:, 1:] * scale - (0.5 if aligned else 0)).chunk(2, dim=1)
    size = (high - low if aligned else (high - low).clamp(min=1)) / rois.new_tensor(shape[::-1])
    axes = (torch.arange(count, device=rois.device) for count in shape)
    bin_coordinates = torch.cartesian_prod(*axes).flip(1)
    return Bins(
        image_index=rois[:, 0].long().repeat_interleave(len(bin_coordinates)),
        corner=(low[:, None] + bin_coordinates * size[:, None]).flatten(0, 1),
        size=size.repeat_interleave(len(bin_coordinates), dim=0),
    )


def _pool_bins(input: Tensor, bins: Bins, sampling_ratio: int, mode: str) -> Tensor:
    """Pool the samples of each bin, and return a (bins, C) tensor."""
    batch_size, _, height, width = input.shape
    extent = bins.size.new_tensor([width, height])
    points, weights, bin_indices = _compute_sample_points(bins, sampling_ratio, extent, batch_size)
    counts = bins.image_index[bin_indices].bincount(minlength=batch_size).tolist()

    # RoIAlign does not zero-pad as a convolution does: a point within one cell of the outermost
    # cell centers is clamped to the border, and a point further out reads zero.
    is_in_range = ((points >= -1) & (points <= extent)).all(dim=1, keepdim=True)
    points = points.where(points < extent - 1, extent - 1).clamp(min=0).where(is_in_range, -2)

    features, rows = to_nhwc(input), len(bins.image_index)
    if mode == "avg":
        return sampled_sum(features, points, weights, bin_indices, counts, rows).to(input.dtype)
    indices = torch.arange(len(points), device=points.device)
    samples = sampled_sum(features, points, torch.ones_like(weights), indices, counts, len(points))
    maxima = samples.new_zeros(rows, samples.shape[1])
    bin_indices = bin_indices[:, None].expand_as(samples)
    maxima = maxima.scatter_reduce(0, bin_indices, samples, "amax", include_self=False)
    return maxima.to(input.dtype)


def _compute_sample_points(
    bins: Bins, sampling_ratio: int, extent: Tensor, batch_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sampling points in image order, with the weight and the bin index of each."""
    if sampling_ratio > 0:
        grid_size = torch.full_like(bins.size, sampling_ratio)
        step, first, lengths = bins.size / grid_size, torch.zeros_like(grid_size), grid_size.long()
    else:
        grid_size = bins.size.ceil().clamp(min=0)
        step = bins.size / grid_size.clamp(min=1)
        first, lengths = _clip_grid_to_features(bins.corner.detach(), step, grid_size, extent)

    order = bins.image_index.argsort(stable=True)
    is_in_batch = (bins.image_index >= 0) & (bins.image_index < batch_size)
    point_counts = (lengths.prod(dim=1) * is_in_batch)[order]
    bin_starts = point_counts.cumsum(0) - point_counts
    bin_ranks = torch.repeat_interleave(point_counts)
    index_in_bin = torch.arange(len(bin_ranks), device=bin_ranks.device) - bin_starts[bin_ranks]
    bin_indices = order[bin_ranks]
    columns = lengths[bin_indices, 0]
    offsets = torch.stack([index_in_bin % columns, index_in_bin // columns], dim=1)
    points = bins.corner[bin_indices] + (offsets + first[bin_indices] + 0.5) * step[bin_indices]
    return points, grid_size.prod(dim=1).reciprocal()[bin_indices], bin_indices


def _clip_grid_to_features(
    corner: Tensor, step: Tensor, grid_size: Tensor, extent: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the first index and the length of the range of each grid that can reach the features.

    The other points would read zero. Skipping them bounds the memory that a very large RoI needs.
    """
    first, end = (
        index.nan_to_num(0).clamp(min=0).minimum(grid_size)
        for index in (((-1 - corner) / step).floor() - 1, ((extent - corner) / step).ceil() + 1)
    )
    # Points are at least half a cell apart, so this limit only bounds the effect of rounding.
    return first, (end - first).clamp(min=0).minimum(2 * extent + 6).long()


def _to_feature_maps(pooled: Tensor, rois: Tensor, output_size: IntOrPair) -> Tensor:
    return pooled.unflatten(0, (len(rois), *to_pair(output_size))).permute(0, 3, 1, 2).contiguous()
