"""AlignConv and deformable convolution, which differ only in their sampling points."""

from collections.abc import Iterable

import torch
from torch import Tensor

from s2anet.ops import reference
from s2anet.ops.backend import bind_kernel
from s2anet.ops.checks import check_floats, check_shape, promote_to_float32
from s2anet.ops.layout import to_nchw, to_nhwc
from s2anet.ops.operators import define_operator
from s2anet.ops.sampled_conv import sampled_conv

IntOrPair = int | tuple[int, int]

tap_points = define_operator(
    "tap_points(Tensor boxes, int rows, int columns, float stride) -> Tensor",
    bind_kernel("tap_points"),
    lambda boxes, rows, columns, stride: boxes.new_empty(*boxes.shape[:-1], rows * columns, 2),
)


def align_conv2d(
    input: Tensor, boxes: Tensor, weight: Tensor, stride: float, bias: Tensor | None = None
) -> Tensor:
    """Convolve with the kernel's sampling points spread evenly over each position's box.

    The box (j * stride, i * stride, k * stride, k * stride, 0) at every cell (i, j) gives a plain
    zero-padded k x k convolution. There is no half-pixel offset and no activation.

    Args:
        input: Features of shape (N, C, H, W).
        boxes: (N, H, W, 5) as cx, cy, w, h, theta, or (N, H, W, 4) as x1, y1, x2, y2, in image
            pixels. They receive gradients if they require them.
        weight: Filters of shape (O, C / groups, kh, kw), with columns along w and rows along h.
        stride: Image pixels per cell of `input`.
        bias: Bias of shape (O,).

    Returns:
        Features of shape (N, O, H, W).
    """
    _check_convolution(input, weight, bias, boxes=boxes)
    rotated, aligned = [(input.shape[0], *input.shape[2:], size) for size in (5, 4)]
    if boxes.shape not in (rotated, aligned):
        raise ValueError(f"boxes must have shape {rotated} or {aligned}, got {tuple(boxes.shape)}")
    if not stride > 0:
        raise ValueError(f"stride must be positive, got {stride}")

    boxes = boxes.to(promote_to_float32(input.dtype))
    if boxes.shape[3] == 4:
        low, high = boxes[..., :2], boxes[..., 2:]
        boxes = torch.cat([(low + high) / 2, high - low, torch.zeros_like(low[..., :1])], dim=-1)
    # Autograd, torch.compile and export trace the torch formula; otherwise one kernel runs.
    is_traced = boxes.requires_grad or torch.compiler.is_compiling()
    compute_points = reference.tap_points if is_traced else tap_points
    points = compute_points(boxes, weight.shape[2], weight.shape[3], stride)
    return _convolve(input, points.unsqueeze(4), None, weight, bias)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Apply a deformable convolution, modulated if `mask` is given. Arguments follow torchvision.

    Args:
        input: Features of shape (N, C, H, W).
        offset: Offsets in cells, of shape (N, offset groups * kh * kw * 2, H', W'), y before x.
        weight: Filters of shape (O, C / groups, kh, kw).
        bias: Bias of shape (O,).
        stride: As in `conv2d`.
        padding: As in `conv2d`.
        dilation: As in `conv2d`.
        mask: Modulation factors of shape (N, offset groups * kh * kw, H', W').

    Returns:
        Features of shape (N, O, H', W').
    """
    _check_convolution(input, weight, bias, offset=offset, mask=mask)
    (batch_size, channels), kernel_size = input.shape[:2], weight.shape[2:]
    out_size = compute_output_size(input, weight, stride, padding, dilation)
    tap_count = kernel_size[0] * kernel_size[1]
    check_shape("offset", offset, (batch_size, f"offset groups * {2 * tap_count}", *out_size))
    offset_groups = offset.shape[1] // (2 * tap_count)
    if offset_groups == 0 or offset.shape[1] % (2 * tap_count) or channels % offset_groups:
        raise ValueError(
            f"offset must have {2 * tap_count} channels for each offset group, and the groups must "
            f"divide the input's {channels} channels; got {offset.shape[1]} offset channels"
        )
    if mask is not None:
        check_shape("mask", mask, (batch_size, offset_groups * tap_count, *out_size))
        mask = torch.unflatten(mask, 1, (offset_groups, tap_count)).permute(0, 3, 4, 2, 1)

    axes = zip(kernel_size, *map(to_pair, (stride, padding, dilation)), out_size, strict=True)
    rows, columns = (
        torch.arange(k, device=input.device)[:, None] * rate
        + (torch.arange(count, device=input.device) * step - pad)
        for k, step, pad, rate, count in axes
    )
    offset = torch.unflatten(offset, 1, (offset_groups, *kernel_size, 2))
    dy, dx = offset.to(promote_to_float32(input.dtype)).unbind(4)  # (N, groups, kh, kw, H', W')
    points = torch.stack([dx + columns[:, None, :], dy + rows[:, None, :, None]], dim=-1)
    return _convolve(input, points.flatten(2, 3).permute(0, 3, 4, 2, 1, 5), mask, weight, bias)


def compute_output_size(
    input: Tensor, weight: Tensor, stride: IntOrPair, padding: IntOrPair, dilation: IntOrPair
) -> list[int]:
    """Return the output height and width of a convolution of `input` with `weight`."""
    strides, paddings, dilations = to_pair(stride), to_pair(padding), to_pair(dilation)
    if min(strides) < 1 or min(dilations) < 1 or min(paddings) < 0:
        raise ValueError(
            "stride and dilation must be positive and padding non-negative, "
            f"got {stride=}, {dilation=} and {padding=}"
        )
    size, kernel_size = tuple(input.shape[-2:]), tuple(weight.shape[-2:])
    axes = zip(size, kernel_size, strides, paddings, dilations, strict=True)
    out_size = [(n + 2 * pad - rate * (k - 1) - 1) // step + 1 for n, k, step, pad, rate in axes]
    if out_size[0] < 1 or out_size[1] < 1:
        raise ValueError(f"{kernel_size=} with {dilation=} exceeds input {size=} with {padding=}")
    return out_size


def to_pair(value: IntOrPair) -> tuple[int, int]:
    """Return `value` as a pair, repeating it if it is a single integer."""
    first, second = value if isinstance(value, Iterable) else (value, value)
    return first, second


def _get_result_dtype(input: Tensor) -> torch.dtype:
    """Return the dtype that a convolution of `input` computes in, taking autocast into account."""
    device_type = input.device.type
    uses_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if uses_autocast and input.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return input.dtype


def _check_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, **other_tensors: Tensor | None
) -> None:
    check_floats(input=input, weight=weight, bias=bias, **other_tensors)
    check_shape("input", input, ("N", "C", "H", "W"))
    check_shape("weight", weight, ("O", "C / groups", "kh", "kw"))
    if bias is not None:
        check_shape("bias", bias, (weight.shape[0],))
    if _get_result_dtype(input) != _get_result_dtype(weight):
        raise TypeError(f"input is {input.dtype} and weight is {weight.dtype}; expected one dtype")
    channels, (out_channels, group_channels) = input.shape[1], weight.shape[:2]
    is_empty = weight.numel() == 0 or channels == 0
    if is_empty or channels % group_channels or out_channels % (channels // group_channels):
        shape = tuple(weight.shape)
        raise ValueError(f"weight {shape=} is incompatible with an input of {channels} channels")


def _convolve(
    input: Tensor, points: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Convolve at `points` (N, H', W', taps, groups, 2), with `mask` (N, H', W', taps, groups)."""
    dtype, groups = _get_result_dtype(input), input.shape[1] // weight.shape[1]
    is_channels_last = input.permute(0, 2, 3, 1).is_contiguous() and not input.is_contiguous()
    result = sampled_conv(
        to_nhwc(input.to(dtype)),
        points.flatten(1, 2).contiguous(),
        None if mask is None else mask.to(points.dtype).flatten(1, 2).contiguous(),
        weight.to(dtype).permute(0, 2, 3, 1).reshape(groups, weight.shape[0] // groups, -1),
    )
    if bias is not None:
        result = result + bias.to(dtype)
    result = torch.unflatten(result, 1, points.shape[1:3])
    # Return the memory format of the input, as conv2d does.
    return result.permute(0, 3, 1, 2) if is_channels_last else to_nchw(result)
