"""The operator behind AlignConv and deformable convolution: a convolution at arbitrary points.

A kernel gathers one chunk of im2col columns, and torch's matrix product consumes it while it is
still in the cache; on the CPU, one fused kernel does both. The backward pass gathers again, so the
full column buffer is never allocated or saved. A "row" is one output position.

    features  (N, H, W, C)
    points    (N, L, taps, point groups, 2): x, y in cells, for each of L output positions
    mask      (N, L, taps, point groups), or None
    weight    (groups, O / groups, taps * C / groups)
    result    (N, L, O)

The points, the mask and sums over chunks are at least float32, whatever the dtype of the features.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from s2anet.ops.backend import Backend, get_backend
from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.ops.cpu.kernels import CpuKernels, pack_panels, supports_fused_backward
from s2anet.ops.cuda_kernels import CudaKernels
from s2anet.ops.native import supports_inverse_index
from s2anet.ops.operators import define_operator, raise_no_second_derivative
from s2anet.ops.reference.sampling import SamplePoints

CPU_CHUNK_BYTES = 8 << 20
# On an accelerator a launch costs more than a cache miss. This holds the finest level of two
# 1024 x 1024 tiles in one chunk.
ACCELERATOR_CHUNK_BYTES = 288 << 20
_PRECISION_LOCK = threading.Lock()

# The tensor arguments of the backward operator: grad, features, points, mask and weight.
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]
Grads = tuple[Tensor, Tensor, Tensor, Tensor]


def _iterate_chunks(
    like: Tensor, count: int, tap_count: int, channels: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield equal slices of `count` rows, each with a (rows, tap_count, channels) buffer."""
    if count == 0:
        return
    max_bytes = CPU_CHUNK_BYTES if like.is_cpu else ACCELERATOR_CHUNK_BYTES
    row_bytes = max(1, tap_count * channels * like.element_size())
    chunk_count = -(count // -max(1, max_bytes // row_bytes))
    chunk_size = -(count // -chunk_count)
    buffer = like.new_empty(chunk_size, tap_count, channels)
    for first in range(0, count, chunk_size):
        end = min(first + chunk_size, count)
        yield slice(first, end), buffer if end - first == chunk_size else buffer[: end - first]


def _flatten_samples(points: Tensor, mask: Tensor | None) -> SamplePoints:
    mask = None if mask is None else mask.contiguous().flatten(0, 1)
    return SamplePoints(points.contiguous().flatten(0, 1), mask, 0, points.shape[1])


def iterate_sample_chunks(
    features: Tensor, points: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, SamplePoints, Tensor]]:
    """Yield each chunk's row slice, its samples, and a buffer for its (rows, taps, C) columns."""
    points, mask, _, rows_per_image = _flatten_samples(points, mask)
    row_count, tap_count = points.shape[:2]
    for rows, columns in _iterate_chunks(features, row_count, tap_count, features.shape[3]):
        chunk_mask = None if mask is None else mask[rows]
        yield rows, SamplePoints(points[rows], chunk_mask, rows.start, rows_per_image), columns


@contextmanager
def use_convolution_precision(like: Tensor) -> Iterator[None]:
    """Let matrix products on the device of `like` use TF32 if cuDNN's convolutions may."""
    # TunableOp reads the legacy form of the setting, and raises if the two forms disagree.
    if not like.is_cuda or like.dtype != torch.float32 or torch.cuda.tunable.is_enabled():
        yield
        return
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn  # the type stubs lack `conv`
    with _PRECISION_LOCK:  # the setting is global, so another thread could overwrite it
        previous_precision = matmul.fp32_precision
        matmul.fp32_precision = "tf32" if cudnn.conv.fp32_precision == "tf32" else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = previous_precision


def _split_groups(values: Tensor, groups: int) -> Tensor:
    """View (rows, ..., C) `values` as (groups, rows, ..., C / groups)."""
    return values.unflatten(-1, (groups, -1)).movedim(-2, 0)


def _forward(features: Tensor, points: Tensor, mask: Tensor | None, weight: Tensor) -> Tensor:
    backend, groups, dtype = get_backend(features.device), len(weight), features.dtype
    compute_dtype = backend.get_storage_dtype(dtype)
    features, weight = (x.to(compute_dtype).contiguous() for x in (features, weight))
    if isinstance(backend, CpuKernels) and groups == 1 and features.dtype == torch.float32:
        result = allocate_feature_map(*points.shape[:2], weight.shape[1])
        samples, panels = _flatten_samples(points, mask), pack_panels(weight[0]).contiguous()
        backend.sampled_conv(features, samples, panels, result.flatten(0, 1))
        return result.to(dtype)
    result = _allocate_result(features, points, mask, weight)
    with use_convolution_precision(features):
        for rows, samples, columns in iterate_sample_chunks(features, points, mask):
            backend.gather(features, samples, columns)
            # Passing `out` also keeps autocast from changing the dtype of the product.
            target = result.flatten(0, 1)[rows]
            if groups == 1:
                torch.mm(columns.flatten(1), weight[0].T, out=target)
            else:
                columns = _split_groups(columns, groups).flatten(2)
                torch.bmm(columns, weight.mT, out=_split_groups(target, groups))
    return result.to(dtype)


def _backward(
    grad: Tensor,
    features: Tensor,
    points: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    output_mask: Sequence[bool],
) -> Grads:
    backend, dtype = get_backend(features.device), features.dtype
    compute_dtype = backend.get_storage_dtype(dtype)
    grad, features, weight = (x.to(compute_dtype).contiguous() for x in (grad, features, weight))
    inputs = grad, features, points, mask, weight
    needs_feature_grad, needs_point_grad, needs_weight_grad = output_mask
    # With a stride most cells are not sampled, so the per-cell products would be mostly zeros.
    is_dense = features.shape[:3].numel() <= 2 * grad.shape[:2].numel()
    is_indexable = len(weight) == 1 and supports_inverse_index(features, points)
    is_by_cell = needs_feature_grad and is_dense and is_indexable
    is_fused = is_by_cell and supports_fused_backward(features, points, grad)
    with use_convolution_precision(features):
        if is_by_cell and isinstance(backend, CudaKernels):
            grad_features, grad_weight = _backward_by_cell(backend, inputs, needs_weight_grad)
        elif is_fused and isinstance(backend, CpuKernels):
            args = features, _flatten_samples(points, mask), grad.flatten(0, 1), weight
            grad_features, grad_weight = backend.sampled_conv_backward(*args, needs_weight_grad)
        else:
            grads = _backward_by_row(backend, inputs, output_mask)
            return grads[0].to(dtype), *grads[1:]
        point_grads = _backward_by_row(backend, inputs, (False, needs_point_grad, False))[1:3]
    return grad_features.to(dtype), *point_grads, grad_weight


def _backward_by_cell(
    backend: CudaKernels, inputs: Operands, needs_weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """Compute the feature and weight gradients from one transposed gather, without atomics.

    For each tap, each cell sums the output gradients of the rows that sample it. That sum times the
    weight is the cell's gradient; times the cell's features, it is a term of the weight gradient.
    """
    grad, features, points, mask, weight = inputs
    _, height, width, channels = features.shape
    tap_count, out_channels = points.shape[2], grad.shape[2]
    inverse_index = backend.build_inverse_index(_flatten_samples(points, mask), height, width)
    cells, grad = features.view(-1, channels), grad.view(-1, out_channels)
    filters = weight.view(out_channels, tap_count, channels).permute(2, 1, 0).reshape(channels, -1)
    grad_cells = torch.empty_like(cells)
    grad_weight = points.new_empty(weight.shape if needs_weight_grad else 0)
    for cell_slice, sums in _iterate_chunks(features, cells.shape[0], tap_count, out_channels):
        backend.gather_transposed(grad, inverse_index, cell_slice.start, sums)
        sums = sums.flatten(1)
        torch.mm(sums, filters.T, out=grad_cells[cell_slice])
        if needs_weight_grad:
            chunk_grad = cells.new_empty(tap_count * out_channels, channels)
            torch.mm(sums.T, cells[cell_slice], out=chunk_grad)
            target = grad_weight.view(out_channels, tap_count, channels)
            accumulate = target.add_ if cell_slice.start else target.copy_
            accumulate(chunk_grad.view(tap_count, out_channels, -1).movedim(1, 0))
    return grad_cells.view(features.shape), grad_weight


def _backward_by_row(backend: Backend, inputs: Operands, output_mask: Sequence[bool]) -> Grads:
    """Compute the gradients that `output_mask` selects, by scattering those of the columns."""
    grad, features, points, mask, weight = inputs
    grads, groups = _allocate_zero_grads(features, points, weight, output_mask), len(weight)
    grad_features, grad_points, grad_mask, grad_weight = grads
    needs_feature_grad, needs_point_grad, needs_weight_grad = output_mask
    if not any(output_mask):
        return grads
    chunk_grad_weight = torch.empty_like(grad_weight, dtype=weight.dtype)
    for rows, samples, columns in iterate_sample_chunks(features, points, mask):
        grad_output = _split_groups(grad.flatten(0, 1)[rows], groups)
        if needs_weight_grad:
            backend.gather(features, samples, columns)
            grouped_columns = _split_groups(columns, groups).flatten(2)
            torch.bmm(grad_output.mT, grouped_columns, out=chunk_grad_weight)
            grad_weight += chunk_grad_weight
        if needs_feature_grad or needs_point_grad:
            _write_column_grads(grad_output, weight, columns)
        if needs_feature_grad:
            backend.scatter(grad_features, samples, columns)
        if needs_point_grad:
            chunk_grads = backend.gather_backward_points(features, samples, columns)
            grad_points.flatten(0, 1)[rows], grad_mask.flatten(0, 1)[rows] = chunk_grads
    return grads


def _write_column_grads(grad_output: Tensor, weight: Tensor, columns: Tensor) -> None:
    target = _split_groups(columns, len(weight))
    # With one group the product is written in place; with more, a group's taps are not contiguous.
    product = target.flatten(2) if len(weight) == 1 else columns.new_empty(target.shape).flatten(2)
    torch.bmm(grad_output, weight, out=product)
    if len(weight) > 1:
        target.copy_(product.view(target.shape))


def _allocate_result(features: Tensor, points: Tensor, _: Tensor | None, weight: Tensor) -> Tensor:
    return features.new_empty(*points.shape[:2], weight.shape[0] * weight.shape[1])


def _allocate_zero_grads(
    features: Tensor, points: Tensor, weight: Tensor, output_mask: Sequence[bool]
) -> Grads:
    needs_feature_grad, needs_point_grad, needs_weight_grad = output_mask
    return (
        points.new_zeros(features.shape if needs_feature_grad else 0),
        points.new_zeros(points.shape if needs_point_grad else 0),
        points.new_zeros(points.shape[:-1] if needs_point_grad else 0),
        points.new_zeros(weight.shape if needs_weight_grad else 0),
    )


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    _, features, points, _, weight, output_mask = args
    grad_features, *other_grads = _allocate_zero_grads(features, points, weight, output_mask)
    return grad_features.to(features.dtype), *other_grads


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_feature_grad, needs_point_grad, needs_mask_grad, needs_weight_grad = ctx.needs_input_grad
    output_mask = [needs_feature_grad, needs_point_grad or needs_mask_grad, needs_weight_grad]
    grads = sampled_conv_backward(grad, *ctx.saved_tensors, output_mask)
    return tuple(
        value.to(saved.dtype) if needed else None
        for value, saved, needed in zip(grads, ctx.saved_tensors, ctx.needs_input_grad, strict=True)
    )


sampled_conv = define_operator(
    "sampled_conv(Tensor features, Tensor points, Tensor? mask, Tensor weight) -> Tensor",
    _forward,
    _allocate_result,
    _differentiate,
)
sampled_conv_backward = define_operator(
    "sampled_conv_backward(Tensor grad, Tensor features, Tensor points, Tensor? mask, "
    "Tensor weight, bool[3] output_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    raise_no_second_derivative,
)
