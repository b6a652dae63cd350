"""A 3x3 convolution for CPU inference."""

from torch import Tensor, nn

from s2anet.ops.cpu import winograd

# Below these sizes, the Winograd transforms cost more than they save.
MIN_CHANNELS, MIN_CELLS = 16, 256


class WinogradConv2d(nn.Conv2d):
    """A 3x3 convolution that uses Winograd's algorithm when no gradient is required."""

    # The transformed filters, with the weight's address and version as their cache key.
    _filter_cache: tuple[tuple[int, int], winograd.Filters] | None = None

    def forward(self, x: Tensor) -> Tensor:
        can_use_winograd = self.in_channels >= MIN_CHANNELS and winograd.is_cpu_inference(x)
        if can_use_winograd and x.ndim == 4 and x[0, 0].numel() >= MIN_CELLS:
            return self.forward_masked(x)
        return super().forward(x)

    def forward_masked(self, x: Tensor, mask: Tensor | None = None, relu: bool = False) -> Tensor:
        """Convolve `x` in the 4x4 blocks that contain a true cell of `mask`; the others are 0.

        Args:
            x: Input of shape (N, C, H, W) that satisfies `winograd.is_cpu_inference`.
            mask: Boolean tensor of shape (N, H, W), or None for all cells.
            relu: Whether to apply ReLU to the output.
        """
        key = self.weight.data_ptr(), 0 if self.weight.is_inference() else self.weight._version
        if self._filter_cache is None or self._filter_cache[0] != key:
            self._filter_cache = key, winograd.transform_filters(self.weight)
        return winograd.winograd_conv2d(x, self._filter_cache[1], self.bias, relu, mask)


def is_same_padded_3x3_conv(module: nn.Module) -> bool:
    """Return whether `module` is a plain 3x3 `nn.Conv2d` that preserves the size of its input."""
    if type(module) is not nn.Conv2d or module.groups != 1 or module.padding_mode != "zeros":
        return False
    geometry = module.kernel_size, module.stride, module.padding, module.dilation
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1))
