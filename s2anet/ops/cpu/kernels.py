"""The compiled CPU backend, which adds the fused convolution and pooling kernels."""

from typing import Any

import torch
from torch import Tensor

from s2anet.ops.checks import promote_to_float32
from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.ops.library import Sampling
from s2anet.ops.native import Kernels, check_tensor, get_sampling_shape, supports_inverse_index
from s2anet.ops.reference.sampling import SamplePoints

PANEL_WIDTH, ROW_GROUP_SIZE = 16, 12  # as in ops/cpu/gemm.h
MIN_PARTITION_ROWS = 512  # amortizes a thread's partial sum of the weight gradient


class CpuKernels(Kernels):
    """The kernels of the CPU library. Those defined here take float32, channels-last features."""

    name = "compiled CPU kernels"

    def get_storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return promote_to_float32(dtype)  # most CPUs multiply 16-bit floats much more slowly

    def sampled_conv(
        self, features: Tensor, samples: SamplePoints, panels: Tensor, result: Tensor
    ) -> None:
        """Convolve `features` at `samples` with packed filters, into the (rows, O) `result`."""
        row_count, out_channels = len(samples.points), result.shape[1]
        shape = _get_fused_shape(features, samples, row_count)
        depth = shape.tap_count * features.shape[3]
        check_tensor(result, features.dtype, (row_count, out_channels))
        check_tensor(panels, features.dtype, (_count_panels(out_channels), depth, PANEL_WIDTH))
        arguments = shape, features, samples.points, samples.mask, panels, out_channels, result
        self._call("sampled_conv", features, arguments)

    def sampled_conv_backward(
        self,
        features: Tensor,
        samples: SamplePoints,
        grad: Tensor,
        weight: Tensor,
        needs_weight_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `features` and of the (1, O, taps * C) `weight`.

        `samples` and the (rows, O) `grad` cover the entire batch. The weight gradient is empty
        unless `needs_weight_grad` is set.
        """
        row_count, out_channels = len(features) * samples.rows_per_image, grad.shape[1]
        check_tensor(grad, features.dtype, (row_count, out_channels))
        if not supports_fused_backward(features, samples.points, grad):
            raise ValueError(
                "the fused backward kernel requires one group and channel counts that are "
                f"multiples of {PANEL_WIDTH}, got {features.shape[3]} and {out_channels} channels"
            )
        shape = _get_fused_shape(features, samples, row_count)
        tap_count, channels = shape.tap_count, shape.group_channels
        check_tensor(weight, grad.dtype, (1, out_channels, tap_count * channels))
        filters = weight.view(out_channels, tap_count, channels).permute(2, 1, 0)
        panels = pack_panels(filters).contiguous()
        partition_count = min(torch.get_num_threads(), -(row_count // -MIN_PARTITION_ROWS))
        sums_shape = partition_count, tap_count, out_channels, channels
        sums = grad.new_zeros(sums_shape) if needs_weight_grad else None
        grad_features = allocate_feature_map(*features.shape)
        inputs = shape, features, samples.points, samples.mask, grad, panels
        arguments = *inputs, out_channels, partition_count, grad_features, sums
        self._call("sampled_conv_backward", grad, arguments)
        if sums is None:
            return grad_features, grad.new_empty(0)
        return grad_features, sums.sum(dim=0).transpose(0, 1).reshape(weight.shape)

    def winograd_conv(
        self, x: Tensor, blocks: Tensor, filters: Tensor, bias: Tensor, relu: bool, result: Tensor
    ) -> None:
        """Write the 4x4 `blocks` of the 3x3 convolution of `x` with `filters` into `result`."""
        out_channels = len(bias)
        check_tensor(bias, x.dtype, (out_channels,))
        check_tensor(filters, x.dtype, (36, _count_panels(out_channels), x.shape[3], PANEL_WIDTH))
        check_tensor(result, x.dtype, (*x.shape[:3], out_channels))
        arguments = filters, bias, out_channels, relu, torch.get_num_threads(), result
        self._call("winograd_conv", x, (*_get_block_arguments(x, blocks), *arguments))

    def winograd_transform_input(self, x: Tensor, blocks: Tensor, spectra: Tensor) -> None:
        """Transform the 6x6 input patches of `blocks` into the (36, blocks, C) `spectra`."""
        check_tensor(spectra, x.dtype, (36, len(blocks), x.shape[3]))
        self._call("winograd_transform_input", x, (*_get_block_arguments(x, blocks), spectra))

    def winograd_transform_grad(self, grad: Tensor, blocks: Tensor, spectra: Tensor) -> None:
        """Transform the output gradient of `blocks` into the (36, blocks, O) `spectra`."""
        check_tensor(spectra, grad.dtype, (36, len(blocks), grad.shape[3]))
        self._call("winograd_transform_grad", grad, (*_get_block_arguments(grad, blocks), spectra))

    def relu_max_pool(self, band: Tensor, previous_row: Tensor | None, result: Tensor) -> None:
        """Apply ReLU and 3x3 max pooling with stride 2 to an (H, W, C) `band`, into `result`.

        `previous_row` is the (W, C) row above the band, or None at the top of the image.
        """
        height, width, channels = band.shape
        check_tensor(result, band.dtype, ((height + 1) // 2, (width + 1) // 2, channels))
        if previous_row is not None:
            check_tensor(previous_row, band.dtype, (width, channels))
        self._call("relu_max_pool", band, (band, height, width, channels, previous_row, result))


def pack_panels(weight: Tensor) -> Tensor:
    """Reshape an (O, ...) `weight` to (ceil(O / PANEL_WIDTH), ..., PANEL_WIDTH), zero-padded."""
    if padding := -len(weight) % PANEL_WIDTH:
        weight = torch.cat([weight, weight.new_zeros(padding, *weight.shape[1:])])
    return weight.unflatten(0, (-1, PANEL_WIDTH)).movedim(1, -1)


def supports_fused_backward(features: Tensor, points: Tensor, grad: Tensor) -> bool:
    """Return whether `CpuKernels.sampled_conv_backward` supports these shapes and dtypes."""
    tap_count, channels, out_channels = points.shape[-3], features.shape[3], grad.shape[-1]
    return (
        channels % PANEL_WIDTH == out_channels % PANEL_WIDTH == 0
        and tap_count * out_channels % ROW_GROUP_SIZE == 0
        and supports_inverse_index(features, points)
        and grad.dtype == torch.float32
    )


def _count_panels(out_channels: int) -> int:
    return -(out_channels // -PANEL_WIDTH)


def _get_fused_shape(features: Tensor, samples: SamplePoints, row_count: int) -> Sampling:
    """Return `get_sampling_shape` for a kernel that has no column buffer."""
    columns = features.new_empty(()).expand(row_count, samples.points.shape[1], features.shape[3])
    return get_sampling_shape(features, samples, columns)


def _get_block_arguments(features: Tensor, blocks: Tensor) -> tuple[Any, ...]:
    """Return the Winograd kernels' first arguments. The values of `blocks` are not checked."""
    _, height, width, channels = features.shape
    check_tensor(blocks, torch.int64, (len(blocks),))
    return features, height, width, channels, blocks, len(blocks)
