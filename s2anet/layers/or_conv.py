"""Active rotating filters (Zhou et al., "Oriented Response Networks") and their pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.errors import UserError

OUTER_TAPS = (0, 1, 2, 5, 8, 7, 6, 3)  # indices in a flattened 3x3 kernel, clockwise


class ORConv2d(nn.Module):
    """A 3x3 convolution that applies each of its filters at several orientations.

    Output channel `orientations * f + r` is filter `f` rotated `r` steps clockwise. The bias is
    not tied across orientations.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels: the number of filters times `orientations`.
        kernel_size: Must be 3. Rotating a larger kernel by 45 degrees would need interpolation.
        stride: Stride of the convolution.
        padding: Zero padding on each side of the input.
        orientations: Number of orientations per filter: 1, 2, 4 or 8.
        bias: Whether to add a learnable bias.
    """

    source_taps: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        padding: int = 1,
        orientations: int = 8,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if kernel_size != 3:
            raise UserError(f"kernel_size must be 3, got {kernel_size}")
        if orientations not in (1, 2, 4, 8) or out_channels % orientations:
            raise UserError(
                f"orientations must be 1, 2, 4 or 8 and divide out_channels={out_channels}, "
                f"got {orientations}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.stride = stride
        self.padding = padding
        self.orientations = orientations
        self.weight = nn.Parameter(torch.empty(out_channels // orientations, in_channels, 3, 3))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.register_buffer("source_taps", _build_source_taps(orientations), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def rotated_filters(self) -> Tensor:
        """Return the (out_channels, in_channels, 3, 3) weight of the equivalent convolution."""
        rotated = self.weight.flatten(2).index_select(2, self.source_taps)
        return torch.unflatten(rotated, 2, (-1, 3, 3)).transpose(1, 2).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.rotated_filters(), self.bias)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, self.stride, self.padding)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, orientations={self.orientations}"


def rotation_invariant_pool(x: Tensor, orientations: int = 8) -> Tensor:
    """Take each filter's maximum response over its orientations.

    Args:
        x: Output of an `ORConv2d`, of shape (N, C, H, W).
        orientations: That layer's number of orientations.

    Returns:
        Orientation-invariant features of shape (N, C / orientations, H, W).
    """
    if orientations == 1:
        return x
    return torch.unflatten(x, 1, (-1, orientations)).max(dim=2).values


def _build_source_taps(orientations: int) -> Tensor:
    """Return the (9 * orientations,) indices that gather the rotated kernels from a filter."""
    sources = [4] * (9 * orientations)  # the center tap does not move
    for rotation in range(orientations):
        for index, tap in enumerate(OUTER_TAPS):
            sources[9 * rotation + tap] = OUTER_TAPS[index - rotation * 8 // orientations]
    return torch.tensor(sources)
