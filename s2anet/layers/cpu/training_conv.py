"""3x3 convolutions that train faster on a CPU than oneDNN's.

Large feature maps use Winograd's algorithm. For smaller ones on AVX2, oneDNN's channels-last weight
gradient of a wide layer takes up to twice as long as the equivalent matrix products.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from s2anet.layers import ORConv2d
from s2anet.layers.cpu.replacement import FxLeafMixin
from s2anet.ops.cpu import winograd

# Below these sizes, the Winograd transforms cost more than they save.
MIN_WINOGRAD_CHANNELS, MIN_WINOGRAD_BLOCKS = 48, 128
MIN_WINOGRAD_VALUES = 12_000  # channels times blocks
MIN_MATMUL_CHANNELS = 128  # below this, unfolding the input costs what the product saves
PIXELS_PER_CHUNK = 512  # so that a chunk's unfolded input fits in the cache


class TrainingConv2d(FxLeafMixin, nn.Conv2d):
    """A 3x3 convolution with stride and padding 1 that selects an algorithm for each input."""

    # Not `forward`: BatchNorm folding calls this method with scaled weights.
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _conv3x3(input, weight, bias)


class TrainingORConv2d(ORConv2d):
    """An `ORConv2d` with stride and padding 1 that uses the algorithms of `TrainingConv2d`."""

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _conv3x3(x, weight, bias)


def is_same_padded_or_conv(module: nn.Module) -> bool:
    """Return whether `module` is a plain `ORConv2d` that preserves the size of its input."""
    return type(module) is ORConv2d and module.stride == module.padding == 1


def _conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and input.is_cpu and not torch.is_autocast_enabled("cpu"):
        channels, block_count = min(weight.shape[:2]), winograd.count_blocks(input)
        is_large = block_count >= max(MIN_WINOGRAD_BLOCKS, MIN_WINOGRAD_VALUES / channels)
        if is_large and channels >= MIN_WINOGRAD_CHANNELS and winograd.has_cpu_kernels(input):
            return winograd.WinogradConvolution.apply(input, weight, bias)
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        if is_avx2 and weight.requires_grad and weight.shape[1] >= MIN_MATMUL_CHANNELS:
            return _MatmulGradientConv.apply(input, weight, bias)
    return F.conv2d(input, weight, bias, padding=1)


class _MatmulGradientConv(torch.autograd.Function):
    """`conv2d` with padding 1, whose weight gradient is computed with matrix products."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return F.conv2d(input, weight, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needs_input_grad, _, needs_bias_grad = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            conv2d_input(input.shape, weight, grad, padding=1) if needs_input_grad else None,
            _compute_weight_gradient(input, grad),
            grad.sum(dim=(0, 2, 3)) if needs_bias_grad else None,
        )


def _compute_weight_gradient(input: Tensor, grad: Tensor) -> Tensor:
    in_channels, (out_channels, height, width) = input.shape[1], grad.shape[1:]
    padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5)  # (N, H, W, 3, 3, C)
    grad = grad.permute(0, 2, 3, 1)
    weight_grad = grad.new_zeros(out_channels, 9 * in_channels)
    chunk_rows = max(1, PIXELS_PER_CHUNK // width)
    chunk_images = max(1, chunk_rows // height)
    for start in range(0, len(grad), chunk_images):
        for top in range(0, height, chunk_rows):
            chunk = slice(start, start + chunk_images), slice(top, top + chunk_rows)
            columns = windows[chunk].reshape(-1, 9 * in_channels)
            weight_grad.addmm_(grad[chunk].reshape(-1, out_channels).T, columns)
    return weight_grad.view(out_channels, 3, 3, in_channels).permute(0, 3, 1, 2)
