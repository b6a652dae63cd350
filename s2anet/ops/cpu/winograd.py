"""Winograd 3x3 convolution for the CPU, with a quarter of the multiplications.

F(4x4, 3x3) computes each 4x4 output block independently, so unneeded blocks can be skipped.
torch's CPU backend has no Winograd algorithm; on a GPU, cuDNN provides one.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from s2anet.ops.backend import get_backend
from s2anet.ops.checks import check_shape
from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.ops.cpu.kernels import CpuKernels, pack_panels

BLOCK_SIZE = 4
INTERPOLATION_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; see ops/cpu/winograd.cpp
# Blocks per chunk of the filter gradient: enough to amortize the accumulation, and few enough to
# stay in the cache.
MIN_CHUNK_BLOCKS = 120
CHUNK_ELEMENTS = 7680  # blocks * channels


def has_cpu_kernels(x: Tensor) -> bool:
    """Return whether the CPU-only kernels can take `x`: float32, without autocast or tracing."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_cpu_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_cpu_float32 and not is_traced and isinstance(get_backend(x.device), CpuKernels)


def is_cpu_inference(x: Tensor) -> bool:
    """Return whether the CPU-only kernels can take `x` and gradients are disabled."""
    return not torch.is_grad_enabled() and has_cpu_kernels(x)


def count_blocks(x: Tensor) -> int:
    """Return the number of 4x4 blocks that cover the (N, C, H, W) tensor `x`."""
    return len(x) * -(x.shape[2] // -BLOCK_SIZE) * -(x.shape[3] // -BLOCK_SIZE)


class Filters(NamedTuple):
    """Filters in the Winograd domain, packed for the CPU kernel."""

    panels: Tensor  # (36, ceil(O / PANEL_WIDTH), C, PANEL_WIDTH)
    out_channels: int


def transform_filters(weight: Tensor) -> Filters:
    """Transform an (O, C, 3, 3) `weight` to the Winograd domain."""
    taps = pack_panels(weight).permute(2, 3, 0, 1, 4)
    spectra = weight.new_tensor(_get_filter_transform()) @ taps.reshape(9, -1)
    return Filters(spectra.view(36, *taps.shape[2:]), len(weight))


@cache
def _get_filter_transform() -> list[list[float]]:
    """Return the (36, 9) matrix that transforms a flattened 3x3 filter."""
    points = torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64)
    denominators = (points[:, None] - points).fill_diagonal_(1).prod(dim=1, keepdim=True)
    rows = torch.cat([torch.vander(points, 3, increasing=True) / denominators, torch.eye(3)[2:]])
    return torch.kron(rows, rows).tolist()


def winograd_conv2d(
    x: Tensor,
    filters: Filters,
    bias: Tensor | None,
    relu: bool = False,
    cell_mask: Tensor | None = None,
) -> Tensor:
    """Apply a 3x3 convolution with padding 1. The result has no gradient.

    Args:
        x: Features of shape (N, C, H, W).
        filters: The result of `transform_filters`.
        bias: (O,), or None.
        relu: Whether to apply ReLU to the result.
        cell_mask: Boolean (N, H, W), true where the result is needed. Blocks without such a cell
            are zero.

    Returns:
        Channels-last features of shape (N, O, H, W).
    """
    backend = get_backend(x.device)
    assert isinstance(backend, CpuKernels)
    features, out_channels = x.permute(0, 2, 3, 1).contiguous(), filters.out_channels
    result = allocate_feature_map(*features.shape[:3], out_channels, zeros=cell_mask is not None)
    if cell_mask is None:
        blocks = torch.arange(count_blocks(x))
    else:
        check_shape("cell_mask", cell_mask, features.shape[:3])
        blocks = to_block_mask(cell_mask).flatten().nonzero()[:, 0]
    bias = x.new_zeros(out_channels) if bias is None else bias
    backend.winograd_conv(features, blocks.contiguous(), filters.panels, bias, relu, result)
    return result.permute(0, 3, 1, 2)


def to_block_mask(cell_mask: Tensor) -> Tensor:
    """Return whether each 4x4 block of the (N, H, W) `cell_mask` has a true cell."""
    return F.max_pool2d(cell_mask.float(), BLOCK_SIZE, ceil_mode=True) > 0


def _split_blocks(blocks: Tensor, channels: int) -> tuple[Tensor, ...]:
    chunk_size = max(MIN_CHUNK_BLOCKS, CHUNK_ELEMENTS // channels)
    return blocks.tensor_split(-(len(blocks) // -chunk_size)) if len(blocks) else ()


class WinogradConvolution(torch.autograd.Function):
    """A 3x3 convolution with padding 1 that uses Winograd's algorithm for the gradients too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        result = winograd_conv2d(x, transform_filters(weight), bias)
        return result.detach()  # autograd rejects an in-place ReLU on a returned view

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        flipped = weight.flip(2, 3).transpose(0, 1)
        return (
            winograd_conv2d(grad, transform_filters(flipped), None) if needs_x_grad else None,
            _compute_weight_grad(x, grad) if needs_weight_grad else None,
            grad.sum(dim=(0, 2, 3)) if needs_bias_grad else None,
        )


def _compute_weight_grad(x: Tensor, grad: Tensor) -> Tensor:
    backend = get_backend(x.device)
    assert isinstance(backend, CpuKernels)
    features, grads = (tensor.permute(0, 2, 3, 1).contiguous() for tensor in (x, grad))
    channels, out_channels = x.shape[1], grad.shape[1]
    grad_filters = x.new_empty(36, out_channels, channels)
    spectra, grad_spectra = x.new_empty(0), x.new_empty(0)
    for chunk_index, blocks in enumerate(_split_blocks(torch.arange(count_blocks(x)), channels)):
        spectra.resize_(36, len(blocks), channels)
        grad_spectra.resize_(36, len(blocks), out_channels)
        backend.winograd_transform_input(features, blocks, spectra)
        backend.winograd_transform_grad(grads, blocks, grad_spectra)
        grad_filters.baddbmm_(grad_spectra.mT, spectra, beta=1 if chunk_index else 0)
    grad_weight = x.new_tensor(_get_filter_transform()).T @ grad_filters.flatten(1)
    return grad_weight.view(3, 3, out_channels, channels).permute(2, 3, 0, 1)
